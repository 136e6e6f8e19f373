//! The benchmark's models in candle, initialised as in Keras where candle can.

use std::collections::HashMap;

use candle_core::{DType, Device, Module, ModuleT, Result, Shape, Tensor, Var};
use candle_nn::{BatchNorm, Conv2d, Conv2dConfig, Dropout, LSTMConfig, Linear, RNN, VarBuilder};

const CPU: &Device = &Device::Cpu;

/// A stack of layers with their weights. Classifiers end in logits.
#[derive(Default)]
pub struct Model {
    layers: Vec<Box<dyn ModuleT>>,
    pub weights: Vec<Var>,
}

fn glorot(shape: impl Into<Shape>, fans: usize) -> Result<Tensor> {
    let limit = (6.0 / fans as f32).sqrt();
    Tensor::rand(-limit, limit, shape, CPU)
}

fn zeros(size: usize) -> Result<Tensor> {
    Tensor::zeros(size, DType::F32, CPU)
}

impl Model {
    pub fn new(workload: &str) -> Result<Self> {
        let model = Self::default();
        match workload {
            "cnn" => {
                let features = model
                    .conv(3, 16)?
                    .then(Tensor::relu)
                    .conv(16, 16)?
                    .then(Tensor::relu);
                features.then(|x| x.flatten_from(2)?.mean(2)).dense(16, 10)
            }
            "lstm" => {
                let states = model
                    .lstm(205, 75)?
                    .add(Dropout::new(0.3))
                    .lstm(75, 75)?
                    .add(Dropout::new(0.3));
                states.dense(75, 1)
            }
            "mlp" => model
                .dense(256, 128)?
                .then(Tensor::relu)
                .dense(128, 64)?
                .then(Tensor::relu)
                .dense(64, 6),
            "tiny" => model.dense(8, 16)?.then(Tensor::relu).dense(16, 3),
            _ => model.autoencoder(),
        }
    }

    pub fn forward(&self, x: &Tensor, training: bool) -> Result<Tensor> {
        self.layers
            .iter()
            .try_fold(x.clone(), |x, layer| layer.forward_t(&x, training))
    }

    fn autoencoder(self) -> Result<Self> {
        let he = |inputs: usize, units| {
            Tensor::randn(0.0, (2.0 / inputs as f32).sqrt(), (units, inputs), CPU)
        };
        let selu = |x: &Tensor| x.elu(1.673_263_242_354_377)? * 1.050_700_987_355_48;
        let mut inputs = 4800;
        let mut model = self.batch_norm(inputs)?;
        for width in [2049, 500, 180, 500, 2049] {
            model = model
                .linear(he(inputs, width)?)?
                .then(selu)
                .batch_norm(width)?;
            if width == 2049 {
                model = model.add(Dropout::new(0.1));
            }
            inputs = width;
        }
        model.linear(he(inputs, 4800)?)
    }

    fn add(mut self, layer: impl ModuleT + 'static) -> Self {
        self.layers.push(Box::new(layer));
        self
    }

    fn then(self, function: impl Fn(&Tensor) -> Result<Tensor> + Send + Sync + 'static) -> Self {
        self.add(candle_nn::func(function))
    }

    fn weight(&mut self, values: Tensor) -> Result<Tensor> {
        let weight = Var::from_tensor(&values)?;
        self.weights.push(weight.clone());
        Ok(weight.into_inner())
    }

    fn linear(mut self, kernel: Tensor) -> Result<Self> {
        let bias = self.weight(zeros(kernel.dim(0)?)?)?;
        let kernel = self.weight(kernel)?;
        Ok(self.add(Linear::new(kernel, Some(bias))))
    }

    fn dense(self, inputs: usize, units: usize) -> Result<Self> {
        self.linear(glorot((units, inputs), inputs + units)?)
    }

    fn conv(mut self, inputs: usize, filters: usize) -> Result<Self> {
        let kernel = self.weight(glorot((filters, inputs, 3, 3), 9 * (inputs + filters))?)?;
        let bias = self.weight(zeros(filters)?)?;
        Ok(self.add(Conv2d::new(
            kernel,
            Some(bias),
            Conv2dConfig {
                padding: 1,
                ..Default::default()
            },
        )))
    }

    fn batch_norm(mut self, size: usize) -> Result<Self> {
        let ones = || Tensor::ones(size, DType::F32, CPU);
        let scale = self.weight(ones()?)?;
        let shift = self.weight(zeros(size)?)?;
        Ok(self.add(BatchNorm::new_with_momentum(
            size,
            zeros(size)?,
            ones()?,
            scale,
            shift,
            1e-3,
            0.01,
        )?))
    }

    fn lstm(mut self, inputs: usize, units: usize) -> Result<Self> {
        let forget_gate = (0..4 * units).map(|gate| f32::from(gate / units == 1));
        let weights = HashMap::from([
            (
                "weight_ih_l0".into(),
                self.weight(glorot((4 * units, inputs), inputs + 4 * units)?)?,
            ),
            (
                "weight_hh_l0".into(),
                self.weight(glorot((4 * units, units), 5 * units)?)?,
            ),
            (
                "bias_ih_l0".into(),
                self.weight(Tensor::from_iter(forget_gate, CPU)?)?,
            ),
        ]);
        let config = LSTMConfig {
            b_hh_init: None,
            ..Default::default()
        };
        let lstm = candle_nn::lstm(
            inputs,
            units,
            config,
            VarBuilder::from_tensors(weights, DType::F32, CPU),
        )?;
        Ok(self.then(move |x| lstm.states_to_tensor(&lstm.seq(x)?)))
    }
}

/// The mean square of a new `Dense(1000)`'s output.
pub fn throwaway_layer(x: &Tensor) -> Result<f32> {
    let layer = Linear::new(glorot((1000, 1000), 2000)?, Some(zeros(1000)?));
    layer.forward(x)?.sqr()?.mean_all()?.to_scalar()
}
