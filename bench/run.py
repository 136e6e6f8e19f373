"""Measures nnscript against its peers and its targets, and prints Markdown (Linux only).

The first run installs the peers into target/. The exit status is 1 if a workload's ratio to the fastest peer has
fallen below its floor in catalogue.py, or if it ends at a clearly wrong loss. A missed target is only marked.
"""

import arithmetic
import operations
import pretrained
import scaling
import training
from catalogue import WORKLOADS
from harness import CPUS, Bench, make_parser, positive, program
from report import publish

SECTIONS = {
    "training": training.section,
    "mixed": arithmetic.mixed,
    "matmul": arithmetic.matmul,
    "sparse": operations.sparse,
    "start": scaling.start,
    "threads": scaling.threads,
    "cores": scaling.cores,
    "sweep": operations.sweep,
    "eager": operations.eager,
    "loop": operations.custom_loop,
    "steps": operations.own_steps,
    "text": operations.text,
    "pretrained": pretrained.section,
    "growth": scaling.growth,
}
LIMIT_S = 30
EVERY_SETTING_LIMIT_S = 300


def main() -> None:
    names = [workload.name for workload in WORKLOADS]
    sections = [name for name in SECTIONS if name != "threads" or len(CPUS) > 1]
    parser = make_parser(__doc__)
    add = parser.add_argument
    add("--candle", type=program, help="peers/candle, already built (default: build it)")
    add("--sections", nargs="+", choices=sections, default=sections, metavar="NAME", help=", ".join(sections))
    add("--workloads", nargs="+", choices=names, default=names, metavar="NAME", help=", ".join(names))
    add("--rounds", type=positive, default=3, help="times through the training section (default: 3)")
    add("--every-setting", action="store_true", help="also try torch.compile and other settings that seldom win")
    add(
        "--limit",
        type=positive,
        metavar="SECONDS",
        help=f"stop a peer after this long (default: {LIMIT_S}, or {EVERY_SETTING_LIMIT_S} with --every-setting)",
    )
    args = parser.parse_args()
    if args.update_docs and set(args.workloads) != set(names):
        parser.error("--update-docs needs every workload, so leave out --workloads")
    args.limit = args.limit or (EVERY_SETTING_LIMIT_S if args.every_setting else LIMIT_S)
    bench = Bench(args)
    publish(bench, ((name, SECTIONS[name](bench)) for name in args.sections))


if __name__ == "__main__":
    main()
