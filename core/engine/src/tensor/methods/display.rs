//! Printing a tensor in aligned rows, with the middle of a large one left out as NumPy does.

use alloc::{format, string::String, vec, vec::Vec};
use core::fmt;

use crate::{dtype::DType, tensor::Tensor};

/// Tensors larger than this show only `EDGE` entries at each end of each axis.
const WHOLE: usize = 1000;
const EDGE: usize = 3;
const LINE_WIDTH: usize = 100;

impl fmt::Debug for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        write!(f, "Tensor({})", self.spec())
    }
}

impl fmt::Display for Tensor {
    fn fmt(&self, f: &mut fmt::Formatter<'_>) -> fmt::Result {
        if self.size() == 0 || self.buffer().is_err() {
            return fmt::Debug::fmt(self, f);
        }
        // The entries of each axis that are shown, with `None` for the gap.
        let shown = |&len: &usize| {
            if self.size() > WHOLE && len > 2 * EDGE {
                (0..EDGE)
                    .map(Some)
                    .chain([None])
                    .chain((len - EDGE..len).map(Some))
                    .collect()
            } else {
                (0..len).map(Some).collect()
            }
        };
        let axes: Vec<Vec<Option<usize>>> = self.shape().iter().map(shown).collect();
        let mut positions = vec![0];
        for (entries, len) in axes.iter().zip(self.shape().iter()) {
            positions = positions
                .iter()
                .flat_map(|row| entries.iter().flatten().map(move |i| row * len + i))
                .collect();
        }
        let values = positions
            .iter()
            .map(|&i| self.element(i))
            .collect::<Result<Vec<_>, _>>();
        let cells = cells(&values.map_err(|_| fmt::Error)?, self.dtype());
        let width = cells.iter().map(String::len).max().unwrap_or(0);
        write_axis(f, &axes, 0, width, &mut cells.iter())
    }
}

/// The values in one notation, with as many decimals as any of them needs.
fn cells(values: &[f64], dtype: DType) -> Vec<String> {
    let sizes = || {
        values
            .iter()
            .map(|value| libm::fabs(*value))
            .filter(|size| size.is_finite() && *size > 0.0)
    };
    let largest = sizes().fold(0.0, f64::max);
    let scientific = largest >= 1e8 || (largest > 0.0 && largest < 1e-4);
    let digits = if dtype == DType::F32 { 7 } else { 4 };
    let most =
        (digits - 1 - libm::floor(libm::log10(largest.max(0.1))) as i32).clamp(1, 7) as usize;
    let needed = |size: f64| {
        most - format!("{size:.most$}")
            .bytes()
            .rev()
            .take_while(|&digit| digit == b'0')
            .count()
    };
    let decimals = sizes().map(needed).max().unwrap_or(1).max(1);
    let cell = |&value: &f64| match dtype {
        DType::Bool => format!("{}", value != 0.0),
        _ if !dtype.is_float() => format!("{value}"),
        _ if scientific => format!("{value:.4e}"),
        _ => format!("{value:.decimals$}"),
    };
    values.iter().map(cell).collect()
}

fn write_axis<'a>(
    f: &mut fmt::Formatter<'_>,
    axes: &[Vec<Option<usize>>],
    depth: usize,
    width: usize,
    cells: &mut impl Iterator<Item = &'a String>,
) -> fmt::Result {
    let Some(entries) = axes.get(depth) else {
        return write!(f, "{:>width$}", cells.next().map_or("", String::as_str));
    };
    let inner_axes = axes.len() - depth - 1;
    let per_line = (LINE_WIDTH / (width + 2)).max(1);
    f.write_str("[")?;
    for (i, entry) in entries.iter().enumerate() {
        match i {
            0 => {}
            _ if inner_axes == 0 && i % per_line != 0 => f.write_str(", ")?,
            _ => write!(
                f,
                ",{}{}",
                "\n".repeat(inner_axes.clamp(1, 2)),
                " ".repeat(depth + 1)
            )?,
        }
        if entry.is_some() {
            write_axis(f, axes, depth + 1, width, cells)
        } else {
            f.write_str("...")
        }?;
    }
    f.write_str("]")
}
