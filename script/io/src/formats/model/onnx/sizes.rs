//! Sizes and shapes as ONNX values. An open one is computed from the `Shape` of the inputs.

use nnscript_core::{Result, Size, Sizes};
use nnscript_engine::op::{Arithmetic, Expression};

use super::graph::{Graph, Wire};
use super::proto::{Attribute, Element};
use super::unsupported;

impl Graph<'_> {
    /// A size as a vector of one `int64`.
    pub fn size(&mut self, size: &Size) -> Result<Wire> {
        match Expression::of(size) {
            Expression::Fixed(number) => Ok(self.ints(&[number])),
            Expression::Variable => {
                let Some(open) = self.open_axes.iter().find(|open| open.size == *size) else {
                    return Err(unsupported(
                        "one of its sizes is too long an expression of the open ones",
                    ));
                };
                let input = open.input.clone();
                Ok(self.axis_size(&input, open.axis))
            }
            Expression::Apply(arithmetic, a, b) => {
                let name = match arithmetic {
                    Arithmetic::Add => "Add",
                    Arithmetic::Mul => "Mul",
                    Arithmetic::Min => "Min",
                    Arithmetic::Max => "Max",
                    Arithmetic::FloorDiv => return self.floor_div(&a, &b),
                    Arithmetic::ShownAs => return self.size(&a),
                };
                let operands = [self.size(&a)?, self.size(&b)?];
                Ok(self.op(name, &operands.each_ref()))
            }
        }
    }

    fn floor_div(&mut self, dividend: &Size, divisor: &Size) -> Result<Wire> {
        // Dividing a size by zero gives zero, where a runtime would fail.
        let one_unless_zero = divisor.max(divisor * -1).min(1);
        let a = self.size(&(dividend * &one_unless_zero))?;
        let b = self.size(&(divisor + 1 - one_unless_zero))?;
        // `Div` rounds towards zero, but `Mod` has the sign of the divisor.
        let remainder = self.op("Mod", &[&a, &b]);
        let multiple = self.op("Sub", &[&a, &remainder]);
        Ok(self.op("Div", &[&multiple, &b]))
    }

    /// The size of one axis of `x`, as a vector of one `int64`.
    pub fn axis_size(&mut self, x: &Wire, axis: usize) -> Wire {
        let range = vec![
            Attribute::int("start", axis as i64),
            Attribute::int("end", axis as i64 + 1),
        ];
        self.typed("Shape", &[x], range, Element::Int64)
    }

    /// Sizes as a vector.
    pub fn sizes(&mut self, sizes: impl IntoIterator<Item = Size>) -> Result<Wire> {
        let sizes = Vec::from_iter(sizes);
        if let Some(fixed) = sizes.iter().map(Size::fixed).collect::<Option<Vec<_>>>() {
            return Ok(self.ints(&fixed));
        }
        let parts = sizes
            .iter()
            .map(|size| self.size(size))
            .collect::<Result<Vec<_>>>()?;
        Ok(self.with(
            "Concat",
            &Vec::from_iter(&parts),
            vec![Attribute::int("axis", 0)],
        ))
    }

    /// A size as one `int32`.
    pub fn size_as_number(&mut self, size: &Size) -> Result<Wire> {
        let vector = self.size(size)?;
        let number = self.along("Squeeze", &vector, &[0]);
        Ok(self.cast(&number, Element::Int32))
    }

    /// The `int32` numbers from zero up to `count`.
    pub fn count_to(&mut self, count: &Size) -> Result<Wire> {
        let first = self.scalar(0.0, Element::Int32);
        let end = self.size_as_number(count)?;
        let step = self.scalar(1.0, Element::Int32);
        Ok(self.op("Range", &[&first, &end, &step]))
    }

    /// `x` repeated to fill `sizes`.
    pub fn expand(&mut self, x: &Wire, sizes: &Sizes) -> Result<Wire> {
        let shape = self.sizes(sizes.iter())?;
        Ok(self.op("Expand", &[x, &shape]))
    }

    pub fn reshape(&mut self, x: &Wire, from: &Sizes, to: &Sizes) -> Result<Wire> {
        if from == to {
            return Ok(x.clone());
        }
        // Saying that only axes of size one come and go keeps the other sizes known to whoever
        // reads the file.
        let is_one = |size: &Size| size.fixed() == Some(1);
        if from
            .iter()
            .filter(|size| !is_one(size))
            .eq(to.iter().filter(|size| !is_one(size)))
        {
            let mut wire = x.clone();
            for (op, sizes) in [("Squeeze", from), ("Unsqueeze", to)] {
                let ones = Vec::from_iter(
                    (0..)
                        .zip(sizes.iter())
                        .filter(|(_, size)| is_one(size))
                        .map(|(axis, _)| axis),
                );
                if !ones.is_empty() {
                    wire = self.along(op, &wire, &ones);
                }
            }
            return Ok(wire);
        }

        let is_empty = to.iter().any(|size| size.fixed() == Some(0));
        if !is_empty && to.iter().filter(|size| size.fixed().is_none()).count() <= 1 {
            let shape = Vec::from_iter(to.iter().map(|size| size.fixed().unwrap_or(-1)));
            return Ok(self.along("Reshape", x, &shape));
        }
        let shape = self.sizes(to.iter())?;
        Ok(self.with(
            "Reshape",
            &[x, &shape],
            vec![Attribute::int("allowzero", 1)],
        ))
    }
}
