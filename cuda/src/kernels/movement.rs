//! Moving elements without changing them.

use nnscript_engine::backend::OpCall;
use nnscript_engine::op;
use nnscript_engine::{DType, Result, Shape, bf16, f16};

use super::{FaultKind, Job, THREADS, WARP, indices};
use crate::launch::{Arguments, Divisor, Place, Pointer};

/// The shortest side for which the tiled transpose beats a strided copy.
const MIN_TRANSPOSE_SIDE: usize = 8;

/// The widest unit of copying that divides all these numbers of bytes.
fn unit_for(sizes: impl IntoIterator<Item = usize>) -> usize {
    let all = sizes.into_iter().fold(0, |all, size| all | size);
    [16, 4, 2]
        .into_iter()
        .find(|&unit| all.is_multiple_of(unit))
        .unwrap_or(1)
}

/// One axis of a copy, with the bytes between neighbours in the source and in the target.
#[derive(Clone, Copy)]
struct Axis {
    size: usize,
    from: isize,
    to: isize,
}

/// The bytes between neighbours on each axis.
fn strides(shape: &Shape, dtype: DType) -> Vec<isize> {
    (1..=shape.rank())
        .map(|axis| (shape[axis..].iter().product::<usize>() * dtype.size()) as isize)
        .collect()
}

/// The kernels' `Axes`.
fn in_units(axes: &[Axis], unit: usize) -> Arguments {
    let mut arguments = Arguments::default();
    for index in 0..6 {
        let Axis { size, from, to } = axes.get(index).copied().unwrap_or(Axis {
            size: 1,
            from: 0,
            to: 0,
        });
        arguments.push(fields![
            Divisor(size),
            from / unit as isize,
            to / unit as isize
        ]);
    }
    fields![arguments, axes.len()]
}

impl Job {
    /// Copies a block of `shape` from one layout to another.
    fn copy(
        &mut self,
        shape: &Shape,
        dtype: DType,
        from: (Pointer, &[isize]),
        to: (Pointer, &[isize]),
    ) -> Result<()> {
        // Innermost first, with neighbours merged where both layouts allow it.
        let mut axes: Vec<Axis> = Vec::new();
        for axis in (0..shape.rank()).rev().filter(|&axis| shape[axis] != 1) {
            let next = Axis {
                size: shape[axis],
                from: from.1[axis],
                to: to.1[axis],
            };
            match axes.last_mut() {
                Some(last)
                    if [last.from, last.to].map(|step| step * last.size as isize)
                        == [next.from, next.to] =>
                {
                    last.size *= next.size;
                }
                _ => axes.push(next),
            }
        }
        let mut unit = dtype.size();
        let places = fields![from.0, to.0];
        let is_long_run =
            |axis: &Axis, step: isize| step == unit as isize && axis.size >= MIN_TRANSPOSE_SIDE;
        if let Some(across) = axes
            .iter()
            .skip(1)
            .position(|axis| is_long_run(axis, axis.from))
            && is_long_run(&axes[0], axes[0].to)
        {
            let columns = axes.remove(across + 1);
            let rows = axes.remove(0);
            let tiles = [rows.size, columns.size].map(|size| size.div_ceil(WARP));
            let arguments = fields![
                places,
                fields![
                    rows.size,
                    columns.size,
                    rows.from / unit as isize,
                    columns.to / unit as isize
                ],
                Divisor(tiles[0]),
                Divisor(tiles[1]),
                in_units(&axes, unit),
                unit as u32,
            ];
            let blocks = tiles[0] * tiles[1] * axes.iter().map(|axis| axis.size).product::<usize>();
            return self.launch("transpose", blocks, THREADS, 0, arguments);
        }
        if let [run, outer @ ..] = &mut axes[..]
            && [run.from, run.to] == [unit as isize; 2]
        {
            let bytes = run.size * unit;
            let steps = outer.iter().flat_map(|axis| [axis.from, axis.to]);
            unit =
                unit_for(
                    steps
                        .map(isize::unsigned_abs)
                        .chain([bytes, from.0.bytes, to.0.bytes]),
                );
            *run = Axis {
                size: bytes / unit,
                from: unit as isize,
                to: unit as isize,
            };
        }
        let len = axes.iter().map(|axis| axis.size).product();
        self.for_each(
            "rearrange",
            len,
            fields![places, len, in_units(&axes, unit), unit as u32],
        )
    }

    /// Fills the output from the input, read from `first` bytes on with these strides.
    fn gather(&mut self, call: &OpCall, first: isize, from: &[isize]) -> Result<()> {
        let shape = &call.outputs[0].shape;
        let dtype = call.outputs[0].dtype;
        self.copy(
            shape,
            dtype,
            (Place::Input(0).plus(first as usize), from),
            (Place::Output(0).plus(0), &strides(shape, dtype)),
        )
    }

    pub(super) fn transpose(&mut self, op: &op::Transpose, call: &OpCall) -> Result<()> {
        let from = strides(&call.inputs[0].shape, call.inputs[0].dtype);
        self.gather(
            call,
            0,
            &op.0.iter().map(|&axis| from[axis]).collect::<Vec<_>>(),
        )
    }

    pub(super) fn slice(&mut self, op: &op::Slice, call: &OpCall) -> Result<()> {
        let from = strides(&call.inputs[0].shape, call.inputs[0].dtype);
        self.gather(
            call,
            op.range(&call.inputs[0].shape).start as isize * from[op.axis],
            &from,
        )
    }

    pub(super) fn flip(&mut self, op: &op::Flip, call: &OpCall) -> Result<()> {
        let mut from = strides(&call.inputs[0].shape, call.inputs[0].dtype);
        let last = (call.inputs[0].shape[op.0] as isize - 1) * from[op.0];
        from[op.0] = -from[op.0];
        self.gather(call, last, &from)
    }

    pub(super) fn concatenate(&mut self, op: &op::Concatenate, call: &OpCall) -> Result<()> {
        let dtype = call.outputs[0].dtype;
        let mut done = 0;
        let to = strides(&call.outputs[0].shape, dtype);
        for (input, shape) in call.inputs.iter().map(|spec| &spec.shape).enumerate() {
            let target = Place::Output(0).plus(done * to[op.0] as usize);
            self.copy(
                shape,
                dtype,
                (Place::Input(input).plus(0), &strides(shape, dtype)),
                (target, &to),
            )?;
            done += shape[op.0];
        }
        Ok(())
    }

    pub(super) fn pad(&mut self, op: &op::Pad, call: &OpCall) -> Result<()> {
        let dtype = call.outputs[0].dtype;
        let [outer, len, inner] = call.inputs[0].shape.around(op.axis..op.axis + 1);
        let [before, after] = op.fixed_widths();
        let sizes = [before, len, after].map(|size| size * inner * dtype.size());
        let unit = unit_for(sizes);
        let [before, kept, after] = sizes.map(|bytes| bytes / unit);
        let pattern = match dtype {
            DType::Bool => u32::from(op.value != 0.0) * 0x0101_0101,
            DType::U8 => u32::from(op.value as u8) * 0x0101_0101,
            DType::F16 => u32::from(f16::from_f32(op.value as f32).to_bits()) * 0x0001_0001,
            DType::BF16 => u32::from(bf16::from_f32(op.value as f32).to_bits()) * 0x0001_0001,
            DType::I32 => op.value as i32 as u32,
            _ => (op.value as f32).to_bits(),
        };
        let row = before + kept + after;
        let arguments = fields![
            Place::Input(0),
            Place::Output(0),
            outer * row,
            before,
            kept,
            Divisor(row),
            pattern,
            unit as u32
        ];
        self.for_each("pad", outer * row, arguments)
    }

    pub(super) fn take(&mut self, op: &op::Take, call: &OpCall) -> Result<()> {
        self.pick(
            call,
            op.axis,
            if op.from_end {
                FaultKind::Index
            } else {
                FaultKind::Id
            },
            None,
        )
    }

    pub(super) fn rows_at(&mut self, op: &op::RowsAt, call: &OpCall) -> Result<()> {
        self.pick(call, 0, FaultKind::Index, Some(op.0))
    }

    /// Takes what each index picks, or `consecutive` entries from the one that the only index
    /// picks.
    fn pick(
        &mut self,
        call: &OpCall,
        axis: usize,
        kind: FaultKind,
        consecutive: Option<usize>,
    ) -> Result<()> {
        let [outer, len, inner] = call.inputs[0].shape.around(axis..axis + 1);
        let count = consecutive.unwrap_or(call.inputs[1].shape.size());
        let row_bytes = inner * call.inputs[0].dtype.size();
        let unit = unit_for([row_bytes]);
        let units = outer * count * row_bytes / unit;
        let arguments = fields![
            Place::Input(0),
            Place::Output(0),
            indices(call, 1, len, kind),
            units,
            Divisor(row_bytes / unit),
            Divisor(count),
            consecutive.is_some(),
            unit as u32,
        ];
        self.for_each("take", units, arguments)
    }

    pub(super) fn put_rows(&mut self, call: &OpCall) -> Result<()> {
        let table = call.inputs[0];
        if !call.is_in_place {
            self.gather(call, 0, &strides(&table.shape, table.dtype))?;
        }
        let [_, len, inner] = table.shape.around(0..1);
        let row_bytes = inner * table.dtype.size();
        let unit = unit_for([row_bytes]);
        let units = call.inputs[2].bytes() / unit;
        let places = fields![
            Place::Input(2),
            Place::Output(0),
            Place::Input(1),
            Place::Halted
        ];
        self.for_each(
            "put_rows",
            units,
            fields![places, units, len, Divisor(row_bytes / unit), unit as u32],
        )
    }

    pub(super) fn one_hot(&mut self, call: &OpCall) -> Result<()> {
        let classes = call.outputs[0].shape[call.inputs[0].shape.rank()];
        let len = call.outputs[0].shape.size();
        self.for_each(
            "one_hot",
            len,
            fields![
                indices(call, 0, classes, FaultKind::Label),
                Place::Output(0),
                len,
                Divisor(classes)
            ],
        )
    }
}
