//! Making tensors from the host's numbers, and from patterns.

use alloc::vec;

use crate::{
    dtype::{DType, Element, Number, for_dtype},
    error::Result,
    op::{Fill, SizeValue},
    shape::{IntoSizes, Shape, Size, Sizes, Spec, refuse_open_as_number},
    tensor::{CHUNK, Engine, EngineExt, Tensor},
};

/// A Rust type that tensors are made from: an [`Element`], `f64` or `i64`.
pub trait HostNumber: Upload {}

/// Nothing outside the crate can name this, which seals [`HostNumber`].
pub trait Upload: Sized {
    /// It is not generic, so it is compiled with this crate's optimisation and not the host's.
    fn tensor(engine: &Engine, shape: &[usize], values: &[Self]) -> Result<Tensor>;
}

impl<T: Element> HostNumber for T {}
impl HostNumber for f64 {}
impl HostNumber for i64 {}

impl<T: Element> Upload for T {
    fn tensor(engine: &Engine, shape: &[usize], values: &[Self]) -> Result<Tensor> {
        engine.upload(shape, T::DTYPE, values.len(), &|first, chunk| {
            T::write_all(&values[first..], chunk)
        })
    }
}

impl Upload for f64 {
    fn tensor(engine: &Engine, shape: &[usize], values: &[Self]) -> Result<Tensor> {
        check_count(Spec::new(shape, DType::F32)?.shape, values.len())?;
        engine.tensor_with(shape, || values.iter().map(|&value| value as f32))
    }
}

impl Upload for i64 {
    fn tensor(engine: &Engine, shape: &[usize], values: &[Self]) -> Result<Tensor> {
        check_count(Spec::new(shape, DType::I32)?.shape, values.len())?;
        if let Some(at) = values
            .iter()
            .position(|&value| i32::try_from(value).is_err())
        {
            bail!(
                Argument,
                "int32 cannot hold the value {} at position {at}",
                values[at];
                "number the ids from 0, or convert the values to f64"
            );
        }
        engine.tensor_with(shape, || values.iter().map(|&value| value as i32))
    }
}

impl Engine {
    /// A tensor of `count` elements. `write` fills a chunk with those from some position on.
    fn upload(
        &self,
        shape: &[usize],
        dtype: DType,
        count: usize,
        write: &dyn Fn(usize, &mut [u8]),
    ) -> Result<Tensor> {
        let spec = Spec::new(shape, dtype)?;
        check_count(spec.shape, count)?;
        let mut first = 0;
        self.fill(spec, &mut |chunk| {
            write(first, chunk);
            first += chunk.len() / dtype.size();
            Ok(())
        })
    }

    /// A tensor with a copy of `values`, in row-major order. An `f64` is rounded to `float32`, and
    /// an `i64` must fit in `int32`.
    pub fn tensor<T: HostNumber>(
        &self,
        shape: impl AsRef<[usize]>,
        values: &[T],
    ) -> Result<Tensor> {
        T::tensor(self, shape.as_ref(), values)
    }

    /// A tensor of `dtype` whose element at each row-major position is `value(position)`.
    /// An integer type refuses a value that it cannot hold exactly.
    pub fn tensor_from_fn(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        mut value: impl FnMut(usize) -> f64,
    ) -> Result<Tensor> {
        self.convert_from(Spec::new(shape, dtype)?, &mut value)
    }

    fn convert_from(&self, spec: Spec, value: &mut dyn FnMut(usize) -> f64) -> Result<Tensor> {
        let dtype = spec.dtype;
        let mut positions = 0..;
        self.fill(spec, &mut |chunk| {
            for (bytes, position) in chunk.chunks_exact_mut(dtype.size()).zip(&mut positions) {
                let value = value(position);
                check_fits(value, dtype)?;
                for_dtype!(dtype, T => <T as Number>::from_f64(value).write(bytes));
            }
            Ok(())
        })
    }

    /// A tensor from its little-endian bytes. Any byte but zero is a true `bool`.
    pub fn tensor_from_bytes(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        bytes: &[u8],
    ) -> Result<Tensor> {
        let spec = Spec::new(shape, dtype)?;
        ensure!(
            bytes.len() == spec.bytes(),
            Shape,
            "a {spec} tensor takes {} bytes, not {}",
            spec.bytes(),
            bytes.len()
        );
        if dtype == DType::Bool {
            return self.tensor_with(spec.shape, || bytes.iter().map(|&byte| byte != 0));
        }
        let buffer = self.device().allocate(spec)?;
        buffer.write(0, bytes)?;
        Ok(Tensor::of_buffer(self, spec, buffer))
    }

    /// A tensor whose little-endian bytes `next` writes, some whole elements at a time, so that a
    /// file need never be in memory beside it. The tensor is allocated first. Any byte but zero is
    /// a true `bool`.
    pub fn tensor_from_chunks(
        &self,
        shape: impl AsRef<[usize]>,
        dtype: DType,
        mut next: impl FnMut(&mut [u8]) -> Result<()>,
    ) -> Result<Tensor> {
        self.fill(Spec::new(shape, dtype)?, &mut |chunk| {
            next(chunk)?;
            if dtype == DType::Bool {
                chunk
                    .iter_mut()
                    .for_each(|byte| *byte = u8::from(*byte != 0));
            }
            Ok(())
        })
    }

    /// Allocates a tensor, and only then asks for its elements, of which there must be enough.
    pub(crate) fn tensor_with<T: Element, I: IntoIterator<Item = T>>(
        &self,
        shape: impl AsRef<[usize]>,
        values: impl FnOnce() -> I,
    ) -> Result<Tensor> {
        let mut values = core::iter::once_with(values).flatten();
        self.fill(Spec::new(shape, T::DTYPE)?, &mut |chunk| {
            chunk
                .chunks_exact_mut(size_of::<T>())
                .zip(&mut values)
                .for_each(|(bytes, value)| value.write(bytes));
            Ok(())
        })
    }

    /// Allocates a tensor, and has `next` write its bytes a chunk at a time.
    fn fill(&self, spec: Spec, next: &mut dyn FnMut(&mut [u8]) -> Result<()>) -> Result<Tensor> {
        let buffer = self.device().allocate(spec)?;
        let mut chunk = vec![0; CHUNK.min(buffer.bytes)];
        for offset in (0..buffer.bytes).step_by(CHUNK) {
            let chunk = &mut chunk[..CHUNK.min(buffer.bytes - offset)];
            next(chunk)?;
            buffer.write(offset, chunk)?;
        }
        Ok(Tensor::of_buffer(self, spec, buffer))
    }

    /// One `float32` number, with no axes.
    pub fn scalar(&self, value: f64) -> Result<Tensor> {
        self.full([], value, DType::F32)
    }

    /// `value` everywhere. With an open size, it is for use in a model.
    pub fn full(&self, shape: impl IntoSizes, value: f64, dtype: DType) -> Result<Tensor> {
        self.filled(shape.into_sizes()?, value, dtype)
    }

    fn filled(&self, sizes: Sizes, value: f64, dtype: DType) -> Result<Tensor> {
        /// The bytes that take less time to write than a kernel takes to prepare.
        const FEW: usize = 1 << 10;
        check_fits(value, dtype)?;
        if self.is_tracing() {
            refuse_open_as_number(value)?;
        }
        let spec = Spec {
            shape: sizes.shape(),
            dtype,
        };
        if spec.bytes() > FEW || !sizes.is_fixed() || self.is_recording() {
            return self.apply(
                Fill {
                    sizes,
                    dtype,
                    value,
                },
                &[],
            );
        }
        self.fill(spec, &mut |chunk| {
            for_dtype!(dtype, T => {
                let element = <T as Number>::from_f64(value);
                for bytes in chunk.chunks_exact_mut(size_of::<T>()) {
                    element.write(bytes);
                }
            });
            Ok(())
        })
    }

    /// A size as one `int32`, with no axes. If it is open, the tensor is for use in a model.
    pub fn size_as_tensor(&self, size: Size) -> Result<Tensor> {
        self.apply(SizeValue(size), &[])
    }

    /// Zero everywhere.
    pub fn zeros(&self, shape: impl IntoSizes, dtype: DType) -> Result<Tensor> {
        self.full(shape, 0.0, dtype)
    }

    /// One everywhere.
    pub fn ones(&self, shape: impl IntoSizes, dtype: DType) -> Result<Tensor> {
        self.full(shape, 1.0, dtype)
    }

    /// The identity matrix.
    pub fn eye(&self, size: usize, dtype: DType) -> Result<Tensor> {
        self.tensor_from_fn([size, size], dtype, |position| {
            f64::from(position % (size + 1) == 0)
        })
    }

    /// From `start` in steps of `step`, up to but not including `stop`.
    pub fn arange(&self, start: f64, stop: f64, step: f64, dtype: DType) -> Result<Tensor> {
        refuse_open_as_number(stop)?;
        let steps = libm::ceil((stop - start) / step);
        ensure!(
            steps.is_finite() && step.is_finite(),
            Argument,
            "cannot count from {start} to {stop} in steps of {step}"
        );
        self.tensor_from_fn([steps as isize].map(|n| n.max(0) as usize), dtype, |i| {
            start + i as f64 * step
        })
    }

    /// The numbers below `len`, which may be open, as `int32`. They are made by operations, so a
    /// plan holds no tensor for them.
    pub fn count_to(&self, len: impl Into<Size>) -> Result<Tensor> {
        self.ones(Sizes::new([len.into()])?, DType::I32)?
            .cumsum(0)?
            .sub(1)
    }

    /// `count` evenly spaced numbers from `start` to `stop`, both included.
    pub fn linspace(&self, start: f64, stop: f64, count: usize, dtype: DType) -> Result<Tensor> {
        let gaps = count.saturating_sub(1).max(1);
        let value = |i| {
            if i == gaps {
                stop
            } else {
                start + (stop - start) * i as f64 / gaps as f64
            }
        };
        self.tensor_from_fn([count], dtype, value)
    }
}

impl Tensor {
    /// Zeros of its shape and type.
    pub fn zeros_like(&self) -> Result<Self> {
        self.engine().zeros(self.sizes(), self.dtype())
    }
}

fn check_count(shape: Shape, count: usize) -> Result<()> {
    ensure!(
        shape.size() == count,
        Shape,
        "the shape {shape} takes {} values, not {count}",
        shape.size()
    );
    Ok(())
}

pub(super) fn check_fits(value: f64, dtype: DType) -> Result<()> {
    ensure!(
        dtype.is_float() || dtype.round(value) == value,
        Argument,
        "{dtype} cannot hold the value {value}";
        "use the dtype \"float32\""
    );
    Ok(())
}
