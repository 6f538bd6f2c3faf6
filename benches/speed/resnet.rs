//! ResNet-50 on images of 224 by 224.

use axtree::prelude::*;
use divan::Bencher;

use crate::models::definitions::ResNet;
use crate::{record, time};

fn model_and_images(batch: usize) -> Result<(ResNet, NamedArray)> {
    let images = random::normal(&Key::new(0), [("batch", batch), ("y", 224), ("x", 224), ("channel", 3)], DType::F32)?;
    Ok((ResNet::load(&axtree::hub::fetch("microsoft/resnet-50")?)?, images))
}

#[divan::bench(args = [1, 8], sample_count = 10)]
fn forward(bencher: Bencher, batch: usize) {
    let ((model, images), logits) = (model_and_images(batch).unwrap(), jit(ResNet::logits));
    time(bencher, "resnet_logits", || logits.call(&model, &images));
}

/// Runs in training mode, and includes the update of batch norm's running statistics.
#[divan::bench(args = [8], sample_count = 5)]
fn gradient(bencher: Bencher, batch: usize) {
    let (model, images) = model_and_images(batch).unwrap();
    let (mut statistics, weights) = model.parts().unwrap();
    let (labels, step) = (NamedArray::arange(("batch", batch), DType::I32).unwrap(), jit(ResNet::loss_and_gradient));
    let mut run = || step.call(&weights, &mut statistics, &images, &labels).unwrap();
    record("resnet_norms", &tree_map(&run(), NamedArray::norm).unwrap());
    bencher.bench_local(|| block_until_ready(&run()).unwrap());
}
