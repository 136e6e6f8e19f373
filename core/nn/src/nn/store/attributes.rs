//! Operations as plain data. An operation declares its stored name and its attributes, so this file
//! only says how each kind of attribute is spelled. Those spellings are a stored format.

use alloc::{format, string::String, vec, vec::Vec};

use crate::{
    Distribution, Result, Size, Sizes,
    collect::TryVec,
    config::{Setting, Value, choose},
    op::{Arithmetic, Attribute, Expression, Extent, Literal, Op},
    program::{Step, depends_on_result},
};

const ARITHMETIC: [(&str, Arithmetic); 6] = [
    ("add", Arithmetic::Add),
    ("mul", Arithmetic::Mul),
    ("floor_div", Arithmetic::FloorDiv),
    ("min", Arithmetic::Min),
    ("max", Arithmetic::Max),
    ("shown_as", Arithmetic::ShownAs),
];

pub(super) type Fields = Vec<(&'static str, Value)>;

/// The sizes of a graph's inputs, which its open sizes are written in terms of. The results of calls
/// that decide a size for themselves follow, as they are met.
pub(super) struct InputSizes(pub Vec<Sizes>);

impl InputSizes {
    /// Takes in the sizes of one of a step's results, if later sizes may need them.
    pub fn note_result(&mut self, step: &Step, sizes: &Sizes) {
        if matches!(step, Step::Call(_)) && sizes.iter().any(|size| depends_on_result(&size)) {
            self.0.push(sizes.clone());
        }
    }

    pub fn describe_op(&self, op: &Op) -> Result<Fields> {
        let mut fields = vec![("op", Value::Text(op.signature().name.into()))];
        op.clone().attributes(&mut |name, attribute| {
            if !matches!(attribute, Attribute::Flags([false, false])) {
                fields.push((name, self.describe(attribute)?));
            }
            Ok(())
        })?;
        Ok(fields)
    }

    /// The operation's shape rule checks the attributes, once it is applied.
    pub fn restore_op(&self, saved: &Value, blanks: &[Op]) -> Result<Op> {
        let name: String = saved.field("op")?;
        let Some(mut op) = blanks
            .iter()
            .find(|op| op.signature().name == name)
            .cloned()
        else {
            bail!(File, "the operation {name:?} is unknown or not implemented");
        };
        op.attributes(&mut |name, attribute| {
            self.restore(saved.get(name).unwrap_or(&Value::None), attribute)
                .map_err(|error| error.within(name))
        })?;
        Ok(op)
    }

    fn describe(&self, attribute: Attribute) -> Result<Value> {
        Ok(match attribute {
            Attribute::Flag(flag) => flag.to_value(),
            Attribute::Flags(flags) => flags.to_value(),
            Attribute::Index(index) => index.to_value(),
            Attribute::Pair(pair) => pair.to_value(),
            Attribute::Indices(indices) => indices.to_value(),
            Attribute::Number(value) => number(*value),
            Attribute::Seed(seed) => Value::Int(*seed as i64),
            Attribute::DType(dtype) => dtype.to_value(),
            Attribute::Padding(padding) => padding.to_value(),
            Attribute::Distribution(distribution) => {
                Value::map(describe_distribution(*distribution)?)
            }
            Attribute::Literals(literals) => {
                let literal = |literal: &Option<Literal>| match literal {
                    None => Value::None,
                    Some(literal) if literal.integer => Value::Int(literal.value as i64),
                    Some(literal) => number(literal.value),
                };
                Value::List(literals.iter().map(literal).collect())
            }
            Attribute::Size(size) | Attribute::OptionalSize(Some(size)) => {
                self.describe_size(size)?
            }
            Attribute::OptionalSize(None) => Value::None,
            Attribute::SizePair(pair) => {
                Value::List(pair.iter().map(|size| self.describe_size(size)).try_vec()?)
            }
            Attribute::Sizes(sizes) => self.describe_shape(sizes)?,
            Attribute::Extents(extents) => {
                let extent = |extent: &Extent| match extent {
                    Extent::Exactly(size) => self.describe_size(size),
                    Extent::Like(axis) => Ok(Value::map([("axis", axis.to_value())])),
                    Extent::Rest => Ok(Value::None),
                };
                Value::List(extents.iter().map(extent).try_vec()?)
            }
        })
    }

    fn restore(&self, saved: &Value, attribute: Attribute) -> Result<()> {
        let items = || Vec::<Value>::from_value(saved);
        match attribute {
            Attribute::Flag(flag) => *flag = bool::from_value(saved)?,
            Attribute::Flags(flags) => *flags = Option::from_value(saved)?.unwrap_or_default(),
            Attribute::Index(index) => *index = usize::from_value(saved)?,
            Attribute::Pair(pair) => *pair = Setting::from_value(saved)?,
            Attribute::Indices(indices) => *indices = Vec::from_value(saved)?,
            Attribute::Number(value) => *value = number_from(saved)?,
            Attribute::Seed(seed) => *seed = i64::from_value(saved)? as u64,
            Attribute::DType(dtype) => *dtype = Setting::from_value(saved)?,
            Attribute::Padding(padding) => *padding = Setting::from_value(saved)?,
            Attribute::Distribution(distribution) => *distribution = restore_distribution(saved)?,
            Attribute::Literals(literals) => {
                let items = items()?;
                ensure!(
                    items.len() == literals.len(),
                    File,
                    "it cannot take {} operands",
                    items.len()
                );
                for (literal, saved) in literals.iter_mut().zip(&items) {
                    if !matches!(saved, Value::None) {
                        *literal = Some(Literal {
                            value: number_from(saved)?,
                            integer: matches!(saved, Value::Int(_)),
                        });
                    }
                }
            }
            Attribute::Size(size) => *size = self.restore_size(saved)?,
            Attribute::OptionalSize(size) if matches!(saved, Value::None) => *size = None,
            Attribute::OptionalSize(size) => *size = Some(self.restore_size(saved)?),
            Attribute::SizePair(pair) => {
                let [first, second] = &items()?[..] else {
                    return Err(saved.unexpected("two sizes"));
                };
                *pair = [self.restore_size(first)?, self.restore_size(second)?];
            }
            Attribute::Sizes(sizes) => *sizes = self.restore_shape(saved)?,
            Attribute::Extents(extents) => {
                let extent = |saved: &Value| match saved.get("axis") {
                    _ if matches!(saved, Value::None) => Ok(Extent::Rest),
                    Some(axis) => usize::from_value(axis).map(Extent::Like),
                    None => self.restore_size(saved).map(Extent::Exactly),
                };
                *extents = items()?.iter().map(extent).try_vec()?;
            }
        }
        Ok(())
    }

    pub fn describe_shape(&self, sizes: &Sizes) -> Result<Value> {
        sizes
            .iter()
            .map(|size| self.describe_size(&size))
            .try_vec()
            .map(Value::List)
    }

    /// `null` is the batch size on the first axis, and the inputs' first open length on any other.
    pub fn restore_shape(&self, saved: &Value) -> Result<Sizes> {
        let size = |(axis, saved): (usize, &Value)| {
            if !matches!(saved, Value::None) {
                return self.restore_size(saved);
            }
            let mut lengths = self.0.iter().flat_map(|input| input.iter().skip(1));
            let size = if axis == 0 {
                self.size(0, 0)
            } else {
                lengths.find(|size| size.fixed().is_none())
            };
            size.ok_or_else(|| {
                error!(
                    File,
                    "the shape has an open size that the model's inputs do not"
                )
            })
        };
        Sizes::new(
            Vec::from_value(saved)?
                .iter()
                .enumerate()
                .map(size)
                .try_vec()?,
        )
    }

    fn size(&self, input: usize, axis: usize) -> Option<Size> {
        self.0.get(input)?.iter().nth(axis)
    }

    /// A number, or an expression in postfix order: `{"size": [[0, 1], 2, "floor_div"]}` is half of
    /// axis 1 of input 0.
    fn describe_size(&self, size: &Size) -> Result<Value> {
        if let Some(fixed) = size.fixed() {
            return Ok(Value::Int(fixed));
        }
        let mut postfix = Vec::new();
        self.write_postfix(size, &mut postfix)?;
        Ok(Value::map([("size", Value::List(postfix))]))
    }

    fn write_postfix(&self, size: &Size, postfix: &mut Vec<Value>) -> Result<()> {
        let place = |(input, sizes): (usize, &Sizes)| {
            Some([input, sizes.iter().position(|own| own == *size)?])
        };
        let item = match (
            Expression::of(size),
            self.0.iter().enumerate().find_map(place),
        ) {
            (Expression::Fixed(number), _) => Value::Int(number),
            (_, Some(place)) => place.to_value(),
            (Expression::Variable, None) => bail!(
                Argument,
                "an open size does not follow from the model's inputs"
            ),
            (Expression::Apply(arithmetic, a, b), None) => {
                self.write_postfix(&a, postfix)?;
                self.write_postfix(&b, postfix)?;
                Value::Text(ARITHMETIC[arithmetic as usize].0.into())
            }
        };
        postfix.push(item);
        Ok(())
    }

    fn restore_size(&self, saved: &Value) -> Result<Size> {
        let Some(postfix) = saved.get("size") else {
            return i64::from_value(saved).map(Size::from);
        };
        let malformed = || postfix.unexpected("a size in postfix order");
        let mut stack = Vec::new();
        for item in Vec::from_value(postfix)? {
            let size = match item {
                Value::Int(number) => number.into(),
                Value::List(_) => {
                    let [input, axis] = Setting::from_value(&item)?;
                    self.size(input, axis).ok_or_else(malformed)?
                }
                _ => {
                    let (Some(b), Some(a)) = (stack.pop(), stack.pop()) else {
                        return Err(malformed());
                    };
                    choose("arithmetic", &item, &ARITHMETIC)?.apply(&a, &b)
                }
            };
            let is_own = || {
                self.0
                    .iter()
                    .any(|input| input.iter().any(|own| own == size))
            };
            ensure!(
                !matches!(Expression::of(&size), Expression::Variable) || is_own(),
                File,
                "a size is too long an expression"
            );
            stack.push(size);
        }
        stack
            .pop()
            .filter(|_| stack.is_empty())
            .ok_or_else(malformed)
    }
}

/// Infinities and NaN as text, since JSON has none.
fn number(value: f64) -> Value {
    if value.is_finite() {
        Value::Float(value)
    } else {
        Value::Text(format!("{value}"))
    }
}

pub(super) fn number_from(saved: &Value) -> Result<f64> {
    if let Value::Text(text) = saved {
        text.parse().map_err(|_| saved.unexpected("a number"))
    } else {
        f64::from_value(saved)
    }
}

pub(super) fn describe_distribution(distribution: Distribution) -> Result<Fields> {
    let (name, parameters) = match distribution {
        Distribution::Uniform { low, high } => ("uniform", [low, high]),
        Distribution::Normal { mean, stddev } => ("normal", [mean, stddev]),
        Distribution::TruncatedNormal { mean, stddev } => ("truncated_normal", [mean, stddev]),
        Distribution::Integers { low, high } => ("integers", [low.into(), high.into()]),
        other => bail!(Argument, "the distribution {other:?} cannot be saved"),
    };
    Ok(vec![
        ("random", Value::Text(name.into())),
        ("parameters", parameters.to_value()),
    ])
}

pub(super) fn restore_distribution(saved: &Value) -> Result<Distribution> {
    let [a, b]: [f64; 2] = saved.field("parameters")?;
    Ok(match &*saved.field::<String>("random")? {
        "uniform" => Distribution::Uniform { low: a, high: b },
        "normal" => Distribution::Normal { mean: a, stddev: b },
        "truncated_normal" => Distribution::TruncatedNormal { mean: a, stddev: b },
        "integers" => Distribution::Integers {
            low: a as i32,
            high: b as i32,
        },
        name => bail!(File, "there is no distribution {name:?}"),
    })
}
