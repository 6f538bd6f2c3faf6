//! ResNet with bottleneck blocks. Images have the axes `y`, `x` and `channel`, and are fastest in that order.

use std::path::Path;

use axtree::checkpoint::{Layout, LoadOptions, Published};
use axtree::nn::{self, BatchNorm, Conv, Init, Linear, Pool};
use axtree::prelude::*;
use axtree::{WindowOptions, value_and_grad_with_aux};
use serde::Deserialize;

use super::Config;

/// The settings, as `config.json` names them.
#[derive(Clone, Deserialize)]
pub struct ResNetConfig {
    pub num_channels: usize,
    pub embedding_size: usize,
    pub hidden_sizes: Vec<usize>,
    pub depths: Vec<usize>,
    pub id2label: std::collections::HashMap<String, String>,
}

#[derive(Clone, Tree)]
pub struct ResNet {
    pub stem: Unit,
    pool: Pool,
    stages: Vec<Vec<Block>>,
    pub classifier: Linear,
}

#[derive(Clone, Tree)]
pub struct Unit {
    pub convolution: Conv,
    pub normalization: BatchNorm,
}

#[derive(Clone, Tree)]
struct Block {
    shortcut: Option<Unit>,
    #[tree(rename = "layer")]
    units: [Unit; 3],
}

/// Whether batch norm uses the running statistics, or those of the batch.
#[derive(Clone, Copy)]
enum Mode {
    Evaluate,
    Train,
}

impl Unit {
    fn init(input: usize, output: usize, size: usize, stride: usize, key: &Key) -> Result<Self> {
        let (window, options) =
            ([("y", size), ("x", size)], WindowOptions::new().stride(stride).padding(size / 2, size / 2));
        let convolution =
            Conv::init_with(window, ("channel", input), ("channel", output), &options, Init::HeNormal, key)?;
        Ok(Self {
            convolution: convolution.without_bias(),
            normalization: BatchNorm::init(("channel", output), 1e-5, 0.1)?,
        })
    }

    fn forward(&mut self, x: &NamedArray, mode: Mode) -> Result<NamedArray> {
        let x = self.convolution.forward(x)?;
        match mode {
            Mode::Evaluate => self.normalization.forward(&x),
            Mode::Train => self.normalization.train(&x),
        }
    }
}

impl Block {
    fn init(input: usize, output: usize, stride: usize, key: &Key) -> Result<Self> {
        let ([a, b, c, d], narrow) = (key.split()?, output / 4);
        Ok(Self {
            shortcut: (input != output || stride != 1).then(|| Unit::init(input, output, 1, stride, &a)).transpose()?,
            units: [
                Unit::init(input, narrow, 1, 1, &b)?,
                Unit::init(narrow, narrow, 3, stride, &c)?,
                Unit::init(narrow, output, 1, 1, &d)?,
            ],
        })
    }

    fn forward(&mut self, x: &NamedArray, mode: Mode) -> Result<NamedArray> {
        let [narrow, mix, widen] = &mut self.units;
        let inner = nn::relu(&mix.forward(&nn::relu(&narrow.forward(x, mode)?)?, mode)?)?;
        let residual = self.shortcut.as_mut().map_or_else(|| Ok(x.clone()), |unit| unit.forward(x, mode))?;
        nn::relu(&(widen.forward(&inner, mode)? + residual)?)
    }
}

impl ResNet {
    pub fn init(config: &ResNetConfig, key: &Key) -> Result<Self> {
        let [stem, classifier, mut rest] = key.split()?;
        let (mut stages, mut width) = (Vec::new(), config.embedding_size);
        for (&output, &depth) in config.hidden_sizes.iter().zip(&config.depths) {
            let mut blocks = Vec::new();
            for index in 0..depth {
                let [key, next] = rest.split()?;
                blocks.push(Block::init(width, output, if index == 0 && !stages.is_empty() { 2 } else { 1 }, &key)?);
                (width, rest) = (output, next);
            }
            stages.push(blocks);
        }
        Ok(Self {
            stem: Unit::init(config.num_channels, config.embedding_size, 7, 2, &stem)?,
            pool: Pool::max([("y", 3), ("x", 3)], &WindowOptions::new().stride(2).padding(1, 1)),
            stages,
            classifier: Linear::init([("channel", width)], [("label", config.id2label.len())], &classifier)?,
        })
    }

    /// The published model in `folder`, in f32.
    pub fn load(folder: &Path) -> Result<Self> {
        let config = Config::read(folder)?;
        config.require("/model_type", "resnet")?;
        config.require("/layer_type", "bottleneck")?;
        config.require("/hidden_act", "relu")?;
        config.require("/downsample_in_first_stage", false)?;
        config.require("/downsample_in_bottleneck", false)?;
        let layout = Layout::new()
            .rename("stem", "resnet.embedder.embedder")
            .rename("stages.{stage}.{block}", "resnet.encoder.stages.{stage}.layers.{block}")
            .rename("classifier", "classifier.1");
        // No map names the dimensions of the kernels, so they are loaded in PyTorch's order and then rearranged.
        let shapes = eval_shape(|| {
            Self::init(&config.parse()?, &Key::new(0))?.with_kernels_as(["channel_out", "channel", "y", "x"])
        })?;
        // PyTorch's batch norm also stores a count of batches.
        let options = LoadOptions::new().cast_floats().ignore_unused();
        Published::open(folder)?.load_with(&shapes, &layout, &options)?.with_kernels_as([
            "y",
            "x",
            "channel",
            "channel_out",
        ])
    }

    fn with_kernels_as(&self, order: [&str; 4]) -> Result<Self> {
        tree_map(self, |leaf| if leaf.has_axis("y") { leaf.rearrange(order) } else { Ok(leaf.clone()) })
    }

    fn forward(&mut self, images: &NamedArray, mode: Mode) -> Result<NamedArray> {
        let x = self.pool.forward(&nn::relu(&self.stem.forward(images, mode)?)?)?;
        let x = self.stages.iter_mut().flatten().try_fold(x, |x, block| block.forward(&x, mode))?;
        self.classifier.forward(&x.mean(["y", "x"])?)
    }

    /// The logits of each image, along `label`, in evaluation mode.
    pub fn logits(&self, images: &NamedArray) -> Result<NamedArray> {
        self.clone().forward(images, Mode::Evaluate)
    }

    /// The running statistics, and the weights.
    pub fn parts(&self) -> Result<(Part<Self>, Part<Self>)> {
        partition(self, |path, _| BatchNorm::is_statistic(path))
    }

    /// The mean cross-entropy of a batch in training mode, and its gradient. `statistics` are updated.
    pub fn loss_and_gradient(
        weights: &Part<Self>,
        statistics: &mut Part<Self>,
        images: &NamedArray,
        labels: &NamedArray,
    ) -> Result<(NamedArray, Part<Self>)> {
        let ((loss, updated), gradient) = value_and_grad_with_aux(weights, |weights| {
            let mut model = combine(weights, &*statistics)?;
            let loss = nn::cross_entropy(&model.forward(images, Mode::Train)?, "label", labels)?.mean(..)?;
            Ok((loss, model.parts()?.0))
        })?;
        *statistics = updated;
        Ok((loss, gradient))
    }
}
