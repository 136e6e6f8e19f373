//! Tensors of strings. They stay on the host, where a layer turns them into numbers before a plan
//! runs, and the ledger does not count them.

use alloc::{rc::Rc, vec::Vec};
use core::any::Any;

use super::{Engine, Storage, Tensor};
use crate::{
    dtype::DType,
    error::Result,
    shape::{Shape, Spec, TensorType},
};

type Strings = Vec<Rc<str>>;

impl Engine {
    /// A tensor of strings in row-major order, for a model whose input has the dtype `String`.
    ///
    /// ```
    /// # use nnscript_engine::prelude::*;
    /// let reviews = Engine::cpu().strings([2], ["a fine film", "dull"])?;
    /// assert_eq!(&*reviews.as_strings()?[1], "dull");
    /// # Ok::<(), Error>(())
    /// ```
    pub fn strings(
        &self,
        shape: impl AsRef<[usize]>,
        values: impl IntoIterator<Item: Into<Rc<str>>>,
    ) -> Result<Tensor> {
        let shape = Shape::new(shape)?;
        let strings: Strings = values.into_iter().map(Into::into).collect();
        ensure!(
            strings.len() == shape.size(),
            Shape,
            "{} strings do not fill the shape {shape}",
            strings.len()
        );
        stand_in_for_strings(self, shape, Rc::new(strings))
    }
}

impl Tensor {
    /// Its strings in row-major order.
    pub fn as_strings(&self) -> Result<&[Rc<str>]> {
        match host_value::<Strings>(self) {
            Some(strings) => Ok(strings),
            None => bail!(
                Argument,
                "this {} tensor has no strings to read",
                self.spec()
            ),
        }
    }
}

/// A tensor of the dtype `String` that carries `value`, also when it is reshaped.
pub fn stand_in_for_strings(engine: &Engine, shape: Shape, value: Rc<dyn Any>) -> Result<Tensor> {
    let ty = TensorType::fixed(Spec::new(shape, DType::String)?);
    Ok(Tensor::new(engine, ty, Storage::Host(value)))
}

/// What such a tensor carries, if that is a `T`.
pub fn host_value<T: Any>(tensor: &Tensor) -> Option<&T> {
    match tensor.storage() {
        Storage::Host(value) => value.downcast_ref(),
        _ => None,
    }
}

/// These rows of a tensor of numbers or strings. Unlike `take`, it allocates only the result.
pub fn copy_rows(tensor: &Tensor, rows: &[usize]) -> Result<Tensor> {
    let whole = tensor.shape();
    let [_, len, row_size] = whole.around(0..whole.axis(0)? + 1);
    ensure!(
        rows.iter().all(|&row| row < len),
        Argument,
        "a row is out of range for {whole}"
    );
    let shape = whole.with(0, rows.len())?;
    let engine = tensor.engine();
    if tensor.dtype() == DType::String {
        let strings = tensor.as_strings()?;
        let picked = rows
            .iter()
            .flat_map(|row| &strings[row * row_size..][..row_size]);
        return engine.strings(shape, picked.cloned());
    }

    let source = tensor.buffer()?;
    let row_bytes = row_size * tensor.dtype().size();
    let mut done = 0;
    engine.tensor_from_chunks(shape, tensor.dtype(), |mut chunk| {
        while !chunk.is_empty() {
            let within = done % row_bytes;
            let (part, rest) = chunk.split_at_mut(chunk.len().min(row_bytes - within));
            source.read(rows[done / row_bytes] * row_bytes + within, part)?;
            done += part.len();
            chunk = rest;
        }
        Ok(())
    })
}
