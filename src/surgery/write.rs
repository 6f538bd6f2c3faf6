//! Lays out the files of the output, and writes them.

use serde_json::{Map, Value};

use super::guard::Destination;
use super::meter::{CHUNK, ProgressMeter};
use super::request::Resize;
use super::sides::{SideFile, SideFiles};
use super::step::DimensionResize;
use super::tensors::{OutputTensor, Work};
use crate::axis_map::FixedTensor;
use crate::axis_map::model::Model;
use crate::dtype::{DType, Number};
use crate::error::Result;
use crate::store::header::{Encoded, HeaderMetadata, TensorHeader, encode};
use crate::store::json::{JsonFile, whole};
use crate::store::output::StagedOutput;
use crate::store::span::Span;
use crate::store::stamp::Watched;

/// One safetensors file of the output.
struct ShardLayout {
    /// The file's name, or `None` if the output is this single file and not a folder.
    name: Option<String>,
    header: Encoded,
    tensors: Vec<OutputTensor>,
}

/// All files of the output.
pub(super) struct OutputFiles {
    shards: Vec<ShardLayout>,
    side_files: Vec<(String, SideFile)>,
    /// The source files, which must not change until the output is complete.
    sources: Vec<Watched>,
}

impl OutputFiles {
    pub fn new(model: &Model, tensors: Vec<OutputTensor>, side_files: SideFiles) -> Result<Self> {
        let (weights, sizes) = (&model.weights, side_files.recorded_sizes());
        let mut by_shard: Vec<Vec<OutputTensor>> = weights.shards.iter().map(|_| Vec::new()).collect();
        tensors.into_iter().for_each(|tensor| by_shard[tensor.shard].push(tensor));
        let mut shards = Vec::new();
        for (shard, tensors) in weights.shards.iter().zip(by_shard) {
            // Skip a shard that held only dropped layers.
            if tensors.is_empty() && weights.index.is_some() {
                continue;
            }
            let mut metadata: Option<HeaderMetadata> = shard.header.metadata.clone();
            metadata.iter_mut().zip(sizes).for_each(|(metadata, description)| description.update(metadata));
            let entries: Vec<TensorHeader> = tensors.iter().map(|tensor| tensor.entry.clone()).collect();
            let header = encode(metadata.as_ref(), &entries, |index| tensors[index].position)?;
            shards.push(ShardLayout { name: weights.is_folder.then(|| shard.output_name()), header, tensors });
        }
        let sources = [&weights.watched()[..], &side_files.sources].concat();
        let mut side_files = side_files.into_files();
        if let Some((name, index)) = weights.output_index() {
            side_files.push((name, SideFile::Text(updated_index(model, index, &shards).text().into())));
        }
        Ok(Self { shards, side_files, sources })
    }

    pub fn bytes(&self) -> u64 {
        let shard_sizes = self.shards.iter().map(|shard| shard.header.file_len);
        shard_sizes.chain(self.side_files.iter().map(|(_, file)| file.len())).fold(0, u64::saturating_add)
    }

    /// The size of each intermediate tensor, which is kept in a scratch file between two steps.
    fn scratch(&self) -> impl Iterator<Item = u64> {
        let steps = self.shards.iter().flat_map(|shard| &shard.tensors).filter_map(|tensor| match &tensor.work {
            Work::Steps(_, steps) => Some(steps.iter().rev().skip(1)),
            _ => None,
        });
        steps.flatten().map(DimensionResize::output_bytes)
    }

    /// The disk space needed: the output, plus the input and output scratch files of the largest step.
    pub fn room(&self) -> u64 {
        self.bytes().saturating_add(2 * self.scratch().max().unwrap_or(0))
    }

    /// Writes all files to a staging area, and then moves them to `target` atomically.
    pub fn write(&self, target: &Destination, request: &Resize) -> Result<()> {
        let total = self.scratch().fold(self.bytes(), u64::saturating_add);
        let meter = ProgressMeter::new(total, request.progress.as_deref());
        meter.advance(0)?;
        let mut output = StagedOutput::begin(&target.path, self.room())?;
        let mut tasks = Vec::new();
        for ShardLayout { name, header, tensors } in &self.shards {
            let file = output.create(name.as_deref(), header.file_len)?;
            meter.write(&file, 0, &header.bytes)?;
            let first = tasks.len();
            tasks.extend(
                tensors.iter().zip(&header.places).map(|(tensor, &(start, len))| (tensor, file.part(start, len))),
            );
            tasks[first..].sort_by_key(|(_, destination)| destination.start());
        }
        for (name, side) in &self.side_files {
            meter.advance(0)?;
            let file = output.create(Some(name), side.len())?;
            match side {
                SideFile::Text(text) => meter.write(&file, 0, text.as_bytes())?,
                SideFile::Bytes(bytes) => meter.write(&file, 0, bytes)?,
                SideFile::File(source) => meter.copy(&Span::open_watched(source)?, &file)?,
            }
        }

        // One thread starts XLA and computes tensors, while this one copies the rest.
        let (computed, copied): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|(tensor, _)| matches!(tensor.work, Work::Steps(..)));
        let run = |tasks: &[(&OutputTensor, Span)]| {
            let result = tasks.iter().try_for_each(|(tensor, to)| write_tensor(tensor, to, &output, &meter));
            // Report only the first error. The other thread fails merely because it was stopped.
            result.or_else(|error| if meter.stop() { Ok(()) } else { Err(error) })
        };
        std::thread::scope(|scope| {
            let computing = scope.spawn(|| run(&computed));
            let copying = run(&copied);
            computing.join().unwrap_or_else(|panic| std::panic::resume_unwind(panic)).and(copying)
        })?;
        output.sync(|| meter.advance(0))?;
        meter.advance(total)?;
        self.sources.iter().try_for_each(Watched::check)?;
        output.commit_over(&target.earlier)
    }
}

/// Updates the weight map and the totals in `model.safetensors.index.json`.
fn updated_index(model: &Model, mut index: JsonFile, shards: &[ShardLayout]) -> JsonFile {
    let tensors =
        || shards.iter().flat_map(|shard| shard.tensors.iter().map(move |tensor| (&tensor.entry, &shard.name)));
    let old: Map<String, Value> = index.get(&["weight_map"]).unwrap_or_default();
    let fresh: Map<String, Value> =
        tensors().map(|(entry, shard)| (entry.name.clone(), shard.clone().into())).collect();
    let mut new: Map<String, Value> =
        old.keys().filter_map(|name| Some((name.clone(), fresh.get(name)?.clone()))).collect();
    new.extend(fresh);
    if new != old {
        index.set(&["weight_map"], &new.into());
    }
    let before = || model.weights.tensors().map(|old| &old.entry);
    let after = || tensors().map(|(entry, _)| entry);
    let bytes = |entry: &TensorHeader| entry.bytes().unwrap_or(0);
    let elements = |entry: &TensorHeader| entry.shape.iter().product::<usize>() as u64;
    let size = after().map(bytes).fold(0, u64::saturating_add);
    let stated = |key| whole(&index.get::<Value>(&["metadata", key])?).map(|number| number as u64);
    let (stated_size, stated_parameters) = (stated("total_size"), stated("total_parameters"));
    if stated_size.is_some() && size != before().map(bytes).sum::<u64>() {
        index.set(&["metadata", "total_size"], &size.into());
    }
    // Adjust the count instead of recomputing it, since writers disagree on whether buffers and tied tensors count.
    if let Some(stated) = stated_parameters {
        let total =
            after().map(elements).fold(stated, u64::saturating_add).saturating_sub(before().map(elements).sum());
        index.set(&["metadata", "total_parameters"], &total.into());
    }
    index
}

/// Does the work for one tensor, and writes the result to `to`.
fn write_tensor(tensor: &OutputTensor, to: &Span, output: &StagedOutput, meter: &ProgressMeter) -> Result<()> {
    match &tensor.work {
        Work::Copy(from) => meter.copy(from, to),
        Work::Constant(dtype, bits) => generate(*dtype, to, meter, |_| Ok(*bits)),
        Work::Rebuild(dtype, buffer) => {
            let mut last = tensor.entry.shape.iter().rev().map(|&size| size as u64);
            let (width, height, one) =
                (last.next().unwrap_or(1), last.next().unwrap_or(1), Number::Integer(1).bits(*dtype)?);
            generate(*dtype, to, meter, |index| match buffer {
                FixedTensor::Causal => Ok(if index % width <= index / width % height { one } else { 0 }),
                FixedTensor::Arange => Number::Integer((index % width).into()).bits(*dtype),
                FixedTensor::Zeros | FixedTensor::Constant => Ok(0),
            })
        }
        Work::Steps(inputs, steps) => {
            let mut inputs = inputs.clone();
            for (number, step) in steps.iter().enumerate() {
                let next = if number + 1 == steps.len() { to.clone() } else { output.scratch(step.output_bytes())? };
                step.run(&inputs, &next, meter)?;
                inputs = vec![next];
            }
            Ok(())
        }
    }
}

/// Fills `to` element by element. `element` gives the bit pattern for each flat index.
fn generate(dtype: DType, to: &Span, meter: &ProgressMeter, element: impl Fn(u64) -> Result<u64>) -> Result<()> {
    let (size, mut bytes) = (dtype.size(), Vec::new());
    for start in (0..to.len()).step_by(CHUNK as usize) {
        bytes.clear();
        for position in start / size as u64..to.len().min(start + CHUNK) / size as u64 {
            bytes.extend_from_slice(&element(position)?.to_le_bytes()[..size]);
        }
        meter.write(to, start, &bytes)?;
    }
    Ok(())
}
