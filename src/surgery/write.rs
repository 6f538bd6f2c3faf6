//! Laying out the files of the output, and writing them.

use serde_json::{Map, Value};

use super::guard::Destination;
use super::meter::{CHUNK, Meter};
use super::request::Resize;
use super::sides::{Side, SideFiles};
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

struct ShardLayout {
    /// The name in the folder, if the output is one.
    name: Option<String>,
    header: Encoded,
    jobs: Vec<OutputTensor>,
}

/// All files of the output.
pub(super) struct OutputFiles {
    shards: Vec<ShardLayout>,
    sides: Vec<(String, Side)>,
    /// The files that it is made from, which must not change until it is written.
    sources: Vec<Watched>,
}

impl OutputFiles {
    pub fn new(model: &Model, jobs: Vec<OutputTensor>, sides: SideFiles) -> Result<Self> {
        let (weights, sizes) = (&model.weights, sides.recorded_sizes());
        let mut by_shard: Vec<Vec<OutputTensor>> = weights.shards.iter().map(|_| Vec::new()).collect();
        jobs.into_iter().for_each(|job| by_shard[job.shard].push(job));
        let mut shards = Vec::new();
        // A shard that held only dropped layers goes with them.
        for (shard, jobs) in
            weights.shards.iter().zip(by_shard).filter(|own| !own.1.is_empty() || weights.index.is_none())
        {
            let mut metadata: Option<HeaderMetadata> = shard.header.metadata.clone();
            metadata.iter_mut().zip(sizes).for_each(|(metadata, description)| description.update(metadata));
            let entries: Vec<TensorHeader> = jobs.iter().map(|job| job.entry.clone()).collect();
            let header = encode(metadata.as_ref(), &entries, |index| jobs[index].position)?;
            shards.push(ShardLayout { name: weights.is_folder.then(|| shard.output_name()), header, jobs });
        }
        let sources = [&weights.watched()[..], &sides.sources].concat();
        let mut sides = sides.into_files();
        if let Some((name, index)) = weights.output_index() {
            sides.push((name, Side::Text(updated_index(model, index, &shards).text().into())));
        }
        Ok(Self { shards, sides, sources })
    }

    pub fn bytes(&self) -> u64 {
        let sizes =
            self.shards.iter().map(|shard| shard.header.file_len).chain(self.sides.iter().map(|side| side.1.len()));
        sizes.fold(0, u64::saturating_add)
    }

    /// What a tensor is between two steps.
    fn scratch(&self) -> impl Iterator<Item = u64> {
        let steps = self.shards.iter().flat_map(|shard| &shard.jobs).filter_map(|job| match &job.work {
            Work::Steps(_, steps) => Some(steps.iter().rev().skip(1)),
            _ => None,
        });
        steps.flatten().map(DimensionResize::output_bytes)
    }

    /// The disk space that writing takes.
    pub fn room(&self) -> u64 {
        self.bytes().saturating_add(2 * self.scratch().max().unwrap_or(0))
    }

    pub fn write(&self, target: &Destination, request: &Resize) -> Result<()> {
        let total = self.scratch().fold(self.bytes(), u64::saturating_add);
        let meter = Meter::new(total, request.progress.as_deref());
        meter.advance(0)?;
        let mut output = StagedOutput::begin(&target.path, self.room())?;
        let mut tasks = Vec::new();
        for ShardLayout { name, header, jobs } in &self.shards {
            let file = output.create(name.as_deref(), header.file_len)?;
            meter.write(&file, 0, &header.bytes)?;
            let first = tasks.len();
            tasks.extend(jobs.iter().zip(&header.places).map(|(job, &(start, len))| (job, file.part(start, len))));
            tasks[first..].sort_by_key(|task| task.1.start());
        }
        for (name, side) in &self.sides {
            meter.advance(0)?;
            let file = output.create(Some(name), side.len())?;
            match side {
                Side::Text(text) => meter.write(&file, 0, text.as_bytes())?,
                Side::Bytes(bytes) => meter.write(&file, 0, bytes)?,
                Side::File(source) => meter.copy(&Span::open_watched(source)?, &file)?,
            }
        }

        // XLA starts and computes while the rest is copied.
        let (computed, copied): (Vec<_>, Vec<_>) =
            tasks.into_iter().partition(|task| matches!(task.0.work, Work::Steps(..)));
        let run = |tasks: &[(&OutputTensor, Span)]| {
            let result = tasks.iter().try_for_each(|(job, to)| run(job, to, &output, &meter));
            // The second to fail has only been stopped by the first.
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

fn updated_index(model: &Model, mut index: JsonFile, shards: &[ShardLayout]) -> JsonFile {
    let jobs = || shards.iter().flat_map(|shard| shard.jobs.iter().map(move |job| (&job.entry, &shard.name)));
    let old: Map<String, Value> = index.get(&["weight_map"]).unwrap_or_default();
    let fresh: Map<String, Value> = jobs().map(|(entry, shard)| (entry.name.clone(), shard.clone().into())).collect();
    let mut new: Map<String, Value> =
        old.keys().filter_map(|name| Some((name.clone(), fresh.get(name)?.clone()))).collect();
    new.extend(fresh);
    if new != old {
        index.set(&["weight_map"], &new.into());
    }
    let (before, after) = (|| model.weights.tensors().map(|old| &old.entry), || jobs().map(|new| new.0));
    let (bytes, elements) = (
        |entry: &TensorHeader| entry.bytes().unwrap_or(0),
        |entry: &TensorHeader| entry.shape.iter().product::<usize>() as u64,
    );
    let size = after().map(bytes).fold(0, u64::saturating_add);
    let stated = |key| whole(&index.get::<Value>(&["metadata", key])?).map(|number| number as u64);
    let (stated_size, stated_parameters) = (stated("total_size"), stated("total_parameters"));
    if stated_size.is_some() && size != before().map(bytes).sum::<u64>() {
        index.set(&["metadata", "total_size"], &size.into());
    }
    // By the difference, since writers disagree about whether buffers and tied tensors count.
    if let Some(stated) = stated_parameters {
        let total =
            after().map(elements).fold(stated, u64::saturating_add).saturating_sub(before().map(elements).sum());
        index.set(&["metadata", "total_parameters"], &total.into());
    }
    index
}

fn run(job: &OutputTensor, to: &Span, output: &StagedOutput, meter: &Meter) -> Result<()> {
    match &job.work {
        Work::Copy(from) => meter.copy(from, to),
        Work::Constant(dtype, bits) => generate(*dtype, to, meter, |_| Ok(*bits)),
        Work::Rebuild(dtype, buffer) => {
            let mut last = job.entry.shape.iter().rev().map(|&size| size as u64);
            let (width, height, one) =
                (last.next().unwrap_or(1), last.next().unwrap_or(1), Number::Integer(1).bits(*dtype)?);
            generate(*dtype, to, meter, |at| match buffer {
                FixedTensor::Causal => Ok(if at % width <= at / width % height { one } else { 0 }),
                FixedTensor::Arange => Number::Integer((at % width).into()).bits(*dtype),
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

/// Writes the element with the bits that `element` gives for each position.
fn generate(dtype: DType, to: &Span, meter: &Meter, element: impl Fn(u64) -> Result<u64>) -> Result<()> {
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
