//! Several small launches as one. A launch costs more than such a kernel's own work does.
//!
//! Launches that depend on one another form a chain, and each chain gets one block. That runs their blocks in turn,
//! with a barrier after each. The argument is a list for each chain:
//!
//! ```text
//! | where each chain starts | kernel, blocks, next, the launch's own argument | kernel, blocks, next, .. |
//! ```

use super::{Kernel, Source, inlined};
use crate::launch::MAX_ARGUMENT_BYTES;

pub const MAX_LAUNCHES: usize = 32;
/// The bytes before the first stage, and before each one's own argument.
const STARTS_BYTES: usize = MAX_LAUNCHES * size_of::<u32>();
const HEADER_BYTES: usize = 4 * size_of::<u32>();

/// One of the launches.
pub struct Stage<'a> {
    /// Its place among the merged kernel's.
    pub kernel: usize,
    pub blocks: u32,
    pub argument: &'a [u8],
}

/// Whether launches with arguments of these sizes can be one.
pub fn can_hold(sizes: impl Iterator<Item = usize> + Clone) -> bool {
    let bytes: usize = sizes.clone().map(|size| HEADER_BYTES + size).sum();
    sizes.count() <= MAX_LAUNCHES && STARTS_BYTES + bytes <= MAX_ARGUMENT_BYTES
}

pub fn argument(chains: &[Vec<Stage>]) -> Vec<u8> {
    let mut bytes = vec![0; STARTS_BYTES];
    for (index, chain) in chains.iter().enumerate() {
        // Where the place of the next stage goes. After the last it stays zero.
        let mut link = index * size_of::<u32>();
        for stage in chain {
            let start = bytes.len();
            bytes[link..][..size_of::<u32>()].copy_from_slice(&(start as u32).to_le_bytes());
            bytes.extend(
                [stage.kernel as u32, stage.blocks, 0, 0]
                    .iter()
                    .flat_map(|word| word.to_le_bytes()),
            );
            bytes.extend(stage.argument);
            link = start + 2 * size_of::<u32>();
        }
    }
    // The driver copies the whole argument at each launch, but each length is another module.
    bytes.resize(bytes.len().next_multiple_of(MAX_ARGUMENT_BYTES / 8), 0);
    bytes
}

pub(super) fn source(name: &str, kernels: &[Kernel], argument_bytes: usize) -> Source {
    let mut branches = String::new();
    let mut bodies = String::new();
    for (index, kernel) in kernels.iter().enumerate() {
        let source = kernel.source();
        let body = source
            .body
            .replace(&source.parameter(), "%stage_argument")
            .replace("%ctaid.x", "%stage_block")
            // What an earlier stage wrote must not be read through the read-only cache.
            .replace("ld.global.nc", "ld.global");
        branches += &format!(
            "\tsetp.eq.u32 %stage_test, %stage_kernel, {index};\n\t@%stage_test bra $KERNEL_{index};\n"
        );
        bodies += &format!(
            "$KERNEL_{index}: // {}\n{}",
            kernel.name(),
            inlined(&body, "$BLOCK_DONE")
        );
    }
    let body = format!(
        "\t.reg .pred %stage_test;
\t.reg .b32 %stage_kernel, %stage_block, %stage_blocks, %stage_next;
\t.reg .b64 %stage_first, %stage_argument;
\tmov.b64 %stage_first, {name}_param_0;
\tmov.u32 %stage_block, %ctaid.x;
\tmad.wide.u32 %stage_argument, %stage_block, 4, %stage_first;
\tld.param.u32 %stage_next, [%stage_argument];
$STAGE:
\tmad.wide.u32 %stage_argument, %stage_next, 1, %stage_first;
\tld.param.u32 %stage_kernel, [%stage_argument];
\tld.param.u32 %stage_blocks, [%stage_argument+4];
\tld.param.u32 %stage_next, [%stage_argument+8];
\tadd.u64 %stage_argument, %stage_argument, {HEADER_BYTES};
\tmov.u32 %stage_block, 0;
$BLOCK:
{branches}\tbra $BLOCK_DONE;
{bodies}$BLOCK_DONE:
\tbar.sync 0;
\tadd.u32 %stage_block, %stage_block, 1;
\tsetp.lt.u32 %stage_test, %stage_block, %stage_blocks;
\t@%stage_test bra $BLOCK;
\tsetp.ne.u32 %stage_test, %stage_next, 0;
\t@%stage_test bra $STAGE;
\tret;"
    );
    Source {
        name: name.into(),
        target: "sm_50",
        argument_bytes,
        bounds: ".maxntid 256, 1, 1\n.minnctapersm 1\n",
        body,
    }
}
