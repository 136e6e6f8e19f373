//! Where a weight's first values come from.

use alloc::{rc::Rc, vec, vec::Vec};

use crate::{
    DType, Distribution, Engine, Result, Shape, Spec, Tensor, Variable,
    config::{Class, Closure, Described, Setting, class::AnySetting},
    ext::{EngineExt, TensorExt},
    op::MatMul,
    program,
};

family! {
    /// Any of the classes in this module, or [your own function](Initializer::custom).
    Initializer "initializer": Scheme = [
        Zeros, Ones, Constant, Identity, RandomUniform, RandomNormal, TruncatedNormal,
        VarianceScaling, GlorotUniform, GlorotNormal, HeUniform, HeNormal, LecunUniform,
        LecunNormal, Orthogonal,
    ], also [
        ("uniform", &RandomUniform::CLASS),
        ("normal", &RandomNormal::CLASS),
        ("custom", &Custom::CLASS),
    ], from_closure Initializer::of_closure, from_other identity_layer
}

/// Keras has a layer and an initializer named `Identity`, and a script has one name for both.
fn identity_layer(value: &crate::config::Value) -> Option<Initializer> {
    let layer = value.downcast::<super::Layer>()?;
    (layer.class_name() == "Identity").then(|| Identity::new().into())
}

pub(super) trait Scheme: Described {
    fn own_seed(&self) -> Option<u64> {
        None
    }

    /// Whether its values must be made at once, as those of a function of the host's must.
    fn is_eager(&self) -> bool {
        false
    }

    fn values(&self, engine: &Engine, shape: Shape, seed: u64) -> Result<Tensor>;
}

impl Initializer {
    /// A `float32` tensor of first values.
    pub fn sample(&self, engine: &Engine, shape: impl AsRef<[usize]>) -> Result<Tensor> {
        self.seeded(engine)?(engine, Spec::new(shape, DType::F32)?.shape)
    }

    /// Your own function from a shape to a weight's first values. It is called when a layer is
    /// built, and is not saved with the model.
    pub fn custom(function: impl Fn(&Engine, Shape) -> Result<Tensor> + 'static) -> Self {
        Self::of(HostFunction(Rc::new(function)))
    }

    fn of_closure(closure: &Closure) -> Self {
        let closure = closure.clone();
        Self::custom(move |engine, shape| {
            let values = closure.call("|shape|", vec![shape.to_value()])?;
            values.downcast().cloned().map_or_else(
                || engine.full(shape, f64::from_value(&values)?, DType::F32),
                Ok,
            )
        })
    }

    /// Fixes the seed now, so that the values do not depend on when they are made.
    fn seeded(&self, engine: &Engine) -> Result<impl Fn(&Engine, Shape) -> Result<Tensor> + use<>> {
        self.0.check()?;
        let scheme = self.0.clone();
        let seed = self.0.own_seed().unwrap_or_else(|| engine.next_seed());
        Ok(move |engine: &Engine, shape| scheme.values(engine, shape, seed))
    }

    pub(super) fn variable(&self, engine: &Engine, spec: Spec) -> Result<Variable> {
        self.variable_as(engine, spec, spec.shape, Ok)
    }

    /// A variable of `spec`, which `finish` makes of values of `shape`.
    pub(super) fn variable_as(
        &self,
        engine: &Engine,
        spec: Spec,
        shape: Shape,
        finish: impl Fn(Tensor) -> Result<Tensor> + 'static,
    ) -> Result<Variable> {
        let values = self.seeded(engine)?;
        let variable =
            Variable::deferred(engine, spec, move |engine| finish(values(engine, shape)?));
        if self.0.is_eager() {
            program::eagerly(engine, || variable.value())?;
        }
        Ok(variable)
    }
}

type MakeValues = dyn Fn(&Engine, Shape) -> Result<Tensor>;

struct HostFunction(Rc<MakeValues>);

impl Described for HostFunction {
    fn class(&self) -> &'static Class {
        &Custom::CLASS
    }

    fn options(&self) -> Vec<&dyn AnySetting> {
        Vec::new()
    }
}

impl Scheme for HostFunction {
    fn is_eager(&self) -> bool {
        true
    }

    fn values(&self, engine: &Engine, shape: Shape, _: u64) -> Result<Tensor> {
        let values = self.0(engine, shape)?;
        ensure!(
            values.shape() == shape,
            Shape,
            "an initializer was asked for the shape {shape}, but gave {}",
            values.shape()
        );
        values.astype(DType::F32)
    }
}

class! {
    /// What a stored model has in place of the user's own function.
    Custom: Initializer () {}
    positional: 0, unimplemented: []
}

impl Scheme for Custom {
    fn values(&self, _: &Engine, _: Shape, _: u64) -> Result<Tensor> {
        bail!(
            Argument,
            "this weight's initializer was a function, which a stored model does not keep";
            "give the weight its values with set_weights"
        )
    }
}

/// A class whose every value is `$value`.
macro_rules! constant {
    (
        $doc:literal $type:ident { $($options:tt)* } $positional:literal,
        |$it:pat_param| $value:expr
    ) => {
        class! {
            #[doc = $doc]
            pub $type: Initializer () { $($options)* }
            positional: $positional, unimplemented: []
        }

        impl Scheme for $type {
            fn values(&self, engine: &Engine, shape: Shape, _: u64) -> Result<Tensor> {
                let $it = self;
                engine.full(shape, $value, DType::F32)
            }
        }
    };
}

constant!(" All zeros." Zeros {} 0, |_| 0.0);
constant!(" All ones." Ones {} 0, |_| 1.0);
constant!(" One value everywhere." Constant {
    /// That value.
    value: f64 = 0.0,
} 1, |it| it.value);

/// A class with a `seed` after its other options.
macro_rules! random {
    ($doc:literal $type:ident { $($options:tt)* } $positional:literal, $values:expr) => {
        class! {
            #[doc = $doc]
            pub $type: Initializer () {
                $($options)*
                /// Makes the values the same on every use. By default they follow the engine's
                /// seed.
                seed: Option<u64> = None,
            }
            positional: $positional, unimplemented: []
        }

        impl Scheme for $type {
            fn own_seed(&self) -> Option<u64> {
                self.seed
            }

            fn values(&self, engine: &Engine, shape: Shape, seed: u64) -> Result<Tensor> {
                let values: fn(&Self, Draw) -> Result<Tensor> = $values;
                values(self, Draw { engine, shape, seed })
            }
        }
    };
}

random!(" Uniform between two bounds." RandomUniform {
    /// The lower bound.
    minval: f64 = -0.05,
    /// The upper bound.
    maxval: f64 = 0.05,
} 3, |it, draw| draw.from(Distribution::Uniform { low: it.minval, high: it.maxval }));

random!(" Normal." RandomNormal {
    /// The centre.
    mean: f64 = 0.0,
    /// The standard deviation.
    stddev: f64 = 0.05 => AT_LEAST_ZERO,
} 3, |it, draw| draw.from(Distribution::Normal { mean: it.mean, stddev: it.stddev }));

random!(" Normal, cut off at two standard deviations." TruncatedNormal {
    /// The centre.
    mean: f64 = 0.0,
    /// The standard deviation before the cut.
    stddev: f64 = 0.05 => AT_LEAST_ZERO,
} 3, |it, draw| draw.from(Distribution::TruncatedNormal { mean: it.mean, stddev: it.stddev }));

random!(
    " Uniform with variance `2 / (fan_in + fan_out)`."
    GlorotUniform {} 1, |_, draw| draw.uniform(draw.glorot())
);
random!(
    " Truncated normal with variance `2 / (fan_in + fan_out)`."
    GlorotNormal {} 1, |_, draw| draw.normal(draw.glorot())
);
random!(
    " Uniform with variance `2 / fan_in`."
    HeUniform {} 1, |_, draw| draw.uniform(2.0 / draw.fans().0)
);
random!(
    " Truncated normal with variance `2 / fan_in`."
    HeNormal {} 1, |_, draw| draw.normal(2.0 / draw.fans().0)
);
random!(
    " Uniform with variance `1 / fan_in`."
    LecunUniform {} 1, |_, draw| draw.uniform(1.0 / draw.fans().0)
);
random!(
    " Truncated normal with variance `1 / fan_in`."
    LecunNormal {} 1, |_, draw| draw.normal(1.0 / draw.fans().0)
);

random!(" A random matrix with orthonormal rows or columns, whichever are fewer." Orthogonal {
    /// What the matrix is multiplied by.
    gain: f64 = 1.0,
} 2, |it, draw| draw.orthogonal(it.gain));

choices! {
    /// What [`VarianceScaling`] divides by.
    Fan "mode" {
        /// The inputs to each unit.
        In "fan_in",
        /// The outputs from each input.
        Out "fan_out",
        /// The average of the two.
        Average "fan_avg",
    }
}

choices! {
    /// What [`VarianceScaling`] draws from.
    Spread "distribution" {
        /// The bell curve, cut off at two standard deviations.
        TruncatedNormal "truncated_normal",
        /// The whole bell curve.
        Normal "untruncated_normal",
        /// An even spread.
        Uniform "uniform",
    }
}

random!(" Random with variance `scale / fan`." VarianceScaling {
    /// The variance times the fan.
    scale: f64 = 1.0 => POSITIVE,
    /// `"fan_in"`, `"fan_out"` or `"fan_avg"`.
    mode: Fan = Fan::In,
    /// `"truncated_normal"`, `"untruncated_normal"` or `"uniform"`.
    distribution: Spread = Spread::TruncatedNormal,
} 4, |it, draw| {
    let (fan_in, fan_out) = draw.fans();
    let variance = it.scale / [fan_in, fan_out, (fan_in + fan_out) / 2.0][it.mode as usize];
    match it.distribution {
        Spread::TruncatedNormal => draw.normal(variance),
        Spread::Normal => draw.from(Distribution::Normal {
            mean: 0.0,
            stddev: libm::sqrt(variance),
        }),
        Spread::Uniform => draw.uniform(variance),
    }
});

class! {
    /// Ones on the diagonal of a matrix.
    pub Identity: Initializer () {
        /// What the matrix is multiplied by.
        gain: f64 = 1.0,
    }
    positional: 1, unimplemented: []
}

impl Scheme for Identity {
    fn values(&self, engine: &Engine, shape: Shape, _: u64) -> Result<Tensor> {
        let [_, columns] = *shape else {
            bail!(
                Shape,
                "an identity initializer needs a matrix, not the shape {shape}"
            )
        };
        engine.tensor_from_fn(shape, DType::F32, |i| {
            if i / columns == i % columns {
                self.gain
            } else {
                0.0
            }
        })
    }
}

/// One request for random values.
struct Draw<'a> {
    engine: &'a Engine,
    shape: Shape,
    seed: u64,
}

impl Draw<'_> {
    fn from(&self, distribution: Distribution) -> Result<Tensor> {
        self.engine
            .random_from_seed(self.shape, distribution, self.seed)
    }

    /// The number of inputs to each unit, and of outputs from each input.
    fn fans(&self) -> (f64, f64) {
        let (fan_in, fan_out) = match *self.shape {
            [] => (1, 1),
            [len] => (len, len),
            [ref window @ .., inputs, outputs] => {
                let taps: usize = window.iter().product();
                (taps * inputs, taps * outputs)
            }
        };
        (fan_in.max(1) as f64, fan_out.max(1) as f64)
    }

    fn glorot(&self) -> f64 {
        2.0 / (self.fans().0 + self.fans().1)
    }

    fn uniform(&self, variance: f64) -> Result<Tensor> {
        let limit = libm::sqrt(3.0 * variance);
        self.from(Distribution::Uniform {
            low: -limit,
            high: limit,
        })
    }

    fn normal(&self, variance: f64) -> Result<Tensor> {
        /// What is left of a standard deviation of one after the cut at two.
        const TRUNCATED_STDDEV: f64 = 0.879_625_661_034_239_8;
        self.from(Distribution::TruncatedNormal {
            mean: 0.0,
            stddev: libm::sqrt(variance) / TRUNCATED_STDDEV,
        })
    }

    /// Gram-Schmidt on normal vectors, which gives the Q of Keras's sign-corrected QR.
    fn orthogonal(&self, gain: f64) -> Result<Tensor> {
        let rank = self.shape.rank();
        ensure!(
            rank >= 2,
            Shape,
            "an orthogonal initializer needs a matrix, not the shape {}",
            self.shape
        );
        let [rows, columns, _] = self.shape.around(rank - 1..rank);
        let count = rows.min(columns);
        let len = rows.max(columns);

        // The temporaries are on an engine of their own, so that they never set a planned peak.
        let normal = self.from(Distribution::Normal {
            mean: 0.0,
            stddev: 1.0,
        })?;
        let mut vectors =
            Engine::cpu().tensor_from_bytes([count, len], DType::F32, &normal.to_bytes()?)?;
        drop(normal);
        // A random matrix that is nearly square is badly conditioned, and takes a second pass in
        // float32.
        let passes = if count > FEW_VECTORS && 2 * count > len {
            2
        } else {
            1
        };
        for _ in 0..passes {
            vectors = orthonormal(vectors, self.engine)?;
        }
        if rows > columns {
            vectors = vectors.transpose()?;
        }
        self.engine
            .tensor_from_bytes(self.shape, DType::F32, &vectors.mul(gain)?.to_bytes()?)
    }
}

/// Up to this many vectors are made orthogonal one by one.
const FEW_VECTORS: usize = 16;

/// Gram-Schmidt by halves, so that nearly all the work is in matmuls. `owner` may interrupt it.
fn orthonormal(vectors: Tensor, owner: &Engine) -> Result<Tensor> {
    let count = vectors.shape()[0];
    if count <= FEW_VECTORS {
        return one_by_one(&vectors);
    }
    owner.check_interrupt()?;
    let half = (count / 2) as isize;
    let first = orthonormal(vectors.slice(0, ..half)?, owner)?;
    let mut second = vectors.slice(0, half..)?;
    drop(vectors);
    let overlaps = second.apply_with(
        MatMul {
            transposed: [false, true],
        },
        &[&first],
    )?;
    second = second.sub(overlaps.matmul(&first)?)?;
    Tensor::concatenate(&[first, orthonormal(second, owner)?], 0)
}

fn one_by_one(vectors: &Tensor) -> Result<Tensor> {
    let len = vectors.shape()[1].max(1);
    let mut values = vectors.to_f64_vec()?;
    for start in (0..values.len()).step_by(len) {
        let (done, rest) = values.split_at_mut(start);
        let vector = &mut rest[..len];
        for other in done.chunks_exact(len) {
            let overlap = dot(vector, other);
            vector
                .iter_mut()
                .zip(other)
                .for_each(|(value, other)| *value -= overlap * other);
        }
        let norm = libm::sqrt(dot(vector, vector));
        vector.iter_mut().for_each(|value| *value /= norm);
    }
    vectors
        .engine()
        .tensor_from_fn(vectors.shape(), DType::F32, |position| values[position])
}

/// With several running sums, so that it vectorises.
fn dot(a: &[f64], b: &[f64]) -> f64 {
    let (a, a_rest) = a.as_chunks::<8>();
    let (b, b_rest) = b.as_chunks::<8>();
    let sums = a.iter().zip(b).fold([0.0; 8], |sums, (a, b)| {
        core::array::from_fn(|i| sums[i] + a[i] * b[i])
    });
    sums.iter().sum::<f64>() + a_rest.iter().zip(b_rest).map(|(a, b)| a * b).sum::<f64>()
}
