//! A deep residual MLP, which learns a function of random inputs by gradient descent.

use clap::Args;
use gpugc::Result;

use crate::device::{Matrix, Zip};
use crate::graph::{Graph, Var};

const FEATURES: usize = 8;
/// Divided by the width, with which the gradient of the last layer grows.
const LEARNING_RATE: f32 = 0.25;

#[derive(Args, Clone, Copy)]
pub(crate) struct Shape {
    /// Each keeps four arrays of BATCH × WIDTH floats for the backward pass
    #[arg(long, default_value_t = 20)]
    pub(crate) layers: usize,
    #[arg(long, default_value_t = 32)]
    pub(crate) width: usize,
    #[arg(long, default_value_t = 4096)]
    pub(crate) batch: usize,
}

pub(crate) struct Mlp {
    /// The first layer's weights, a weight and a bias for each hidden one, and the last's weights.
    pub(crate) parameters: Vec<Var>,
    inputs: Var,
    negated_targets: Var,
    /// The loss is a sum over the batch, so this is divided by its size.
    rate: Matrix,
}

impl Mlp {
    pub(crate) fn new(graph: &Graph, Shape { layers, width, batch }: Shape) -> Result<Self> {
        let (device, mut rng) = (graph.device, fastrand::Rng::with_seed(1));
        let mut random = |shape, fan_in: usize| {
            device.matrix(shape, |_| (2.0 * rng.f32() - 1.0) / (fan_in as f32).sqrt())
        };
        let inputs = random((batch, FEATURES), 1)?;
        let mut parameters = vec![random((FEATURES, width), FEATURES)?];
        // Small hidden layers keep the sum of all their outputs small.
        let fan_in = width.saturating_mul(layers).saturating_mul(layers);
        for _ in 0..layers {
            parameters.extend([random((width, width), fan_in)?, random((1, width), fan_in)?]);
        }
        parameters.push(random((width, 1), width)?);
        let x = inputs.elements.to_vec(&device.stream)?;
        let target = |row: usize| x[row * FEATURES].abs() - x[row * FEATURES + 1];
        Ok(Self {
            parameters: parameters.into_iter().map(|value| graph.parameter(value)).collect(),
            inputs: graph.constant(inputs),
            negated_targets: graph.constant(device.matrix((batch, 1), |row| -target(row))?),
            rate: device.matrix((1, 1), |_| LEARNING_RATE / width as f32 / batch as f32)?,
        })
    }

    /// The sum of the squared errors.
    pub(crate) fn loss(&self, graph: &Graph) -> Result<Var> {
        let [first, hidden @ .., last] = &self.parameters[..] else { unreachable!() };
        let mut x = graph.product(&self.inputs, first)?;
        for layer in hidden.chunks(2) {
            let linear = graph.sum(&graph.product(&x, &layer[0])?, &layer[1])?;
            x = graph.sum(&x, &graph.relu(&linear)?)?;
        }
        graph.squares(&graph.sum(&graph.product(&x, last)?, &self.negated_targets)?)
    }

    /// Returns the mean squared error from before the step.
    pub(crate) fn step(&mut self, graph: &Graph) -> Result<f32> {
        let (device, loss) = (graph.device, self.loss(graph)?);
        let total = loss.value.elements.clone();
        let mut gradients = graph.backward(loss)?;
        for parameter in &mut self.parameters {
            let Some(gradient) = gradients.take(parameter) else { continue };
            let change = device.zip(Zip::Multiply, &gradient, &self.rate)?;
            *parameter = graph.parameter(device.zip(Zip::Subtract, &parameter.value, &change)?);
        }
        Ok(total.to_vec(&device.stream)?[0] / self.inputs.value.rows as f32)
    }
}
