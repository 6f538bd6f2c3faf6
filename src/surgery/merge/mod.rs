//! Merges a LoRA adapter into its base model, from file to file.

mod heads;
mod tensors;
mod ties;
mod vocabulary;

use std::path::Path;

use super::amendments::Amendments;
use super::report::ResizeReport;
use super::request::Resize;
use super::rewrite;
use crate::adapter::Adapter;
use crate::axis_map::AxisMap;
use crate::axis_map::model::Model;
use crate::error::{Result, bail, ensure};
use crate::folder::CONFIG;
use crate::folder::contents::{ADAPTER_CONFIG, ADAPTER_WEIGHTS, is_adapter};
use crate::store::text::{quoted, shown, some};

/// The options of [`merge_adapter`], which has an example.
#[derive(Clone, Debug, Default)]
#[must_use]
pub struct MergeOptions(Resize);

impl MergeOptions {
    /// The default options: write the output, and replace nothing.
    pub fn new() -> Self {
        Self::default()
    }

    /// Uses `map` instead of the built-in axis map, if the base model's vocabulary has to be resized to the adapter's.
    pub fn map(self, map: AxisMap) -> Self {
        Self(self.0.map(map))
    }

    /// Runs the checks and returns the report, but writes nothing. See [`Resize::dry_run`].
    pub fn dry_run(self) -> Self {
        Self(self.0.dry_run())
    }

    /// Allows replacing an earlier checkpoint at the output path. See [`Resize::force`].
    pub fn force(self) -> Self {
        Self(self.0.force())
    }

    /// Calls `report` with the bytes written so far and their total. See [`Resize::on_progress`].
    pub fn on_progress(self, report: impl Fn(u64, u64) -> Result<()> + Send + Sync + 'static) -> Self {
        Self(self.0.on_progress(report))
    }
}

/// Merges the peft LoRA or DoRA in the folder `adapter` into the model in the folder `base`, and writes the result to
/// `output`.
///
/// The result computes what peft computes with the adapter loaded. If the adapter has embeddings of another size, the
/// vocabulary is resized to match. If it has a tokenizer, that replaces the base model's. As in
/// [`resize`](super::resize), tensors are streamed, everything else is copied byte for byte, and the output is written
/// atomically.
///
/// ```
/// use axtree::checkpoint::{MergeOptions, merge_adapter};
///
/// # use std::fs;
/// # let folder = tempfile::tempdir()?;
/// # let [base, adapter, merged] = ["base", "adapter", "merged"].map(|name| folder.path().join(name));
/// # let write = |path: std::path::PathBuf, tensors: &[(&str, f32)]| {
/// #     let entry = |(i, (name, _)): (usize, &(&str, f32))| {
/// #         format!(r#""{name}":{{"dtype":"F32","shape":[1,1],"data_offsets":[{},{}]}}"#, 4 * i, 4 * i + 4)
/// #     };
/// #     let header = format!("{{{}}}", tensors.iter().enumerate().map(entry).collect::<Vec<_>>().join(","));
/// #     let mut bytes = [&(header.len() as u64).to_le_bytes(), header.as_bytes()].concat();
/// #     bytes.extend(tensors.iter().flat_map(|(_, value)| value.to_le_bytes()));
/// #     fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, bytes))
/// # };
/// # let last_value = |path| fs::read(path).map(|bytes| f32::from_le_bytes(*bytes.last_chunk().unwrap()));
/// // Each of these tensors is a 1 x 1 matrix.
/// write(base.join("model.safetensors"), &[("proj.weight", 1.0)])?;
/// fs::write(base.join("config.json"), "{}")?;
/// let lora = [("base_model.model.proj.lora_A.weight", 2.0), ("base_model.model.proj.lora_B.weight", 3.0)];
/// write(adapter.join("adapter_model.safetensors"), &lora)?;
/// fs::write(adapter.join("adapter_config.json"), r#"{"peft_type": "LORA", "r": 1, "lora_alpha": 4}"#)?;
///
/// let report = merge_adapter(&base, &adapter, &merged, &MergeOptions::new())?;
/// assert_eq!(report.changed, ["proj.weight"]);
/// // W + alpha / r * B A
/// assert_eq!(last_value(merged.join("model.safetensors"))?, 1.0 + 4.0 * 3.0 * 2.0);
/// # Ok::<(), Box<dyn std::error::Error>>(())
/// ```
///
/// # Errors
///
/// - [`InvalidArgument`](crate::ErrorKind::InvalidArgument) if `base` is an adapter or is not a folder with a
///   `config.json`, if `output` overlaps an input, or if `output` exists and [`MergeOptions::force`] is not set.
/// - [`Checkpoint`](crate::ErrorKind::Checkpoint) if the adapter is not a supported LoRA or DoRA, if its tensors do not
///   match the base model's, if an adapted weight is quantized, or if a merged value is not finite.
/// - Any error of [`resize`](super::resize) in reading and writing the files.
pub fn merge_adapter(
    base: impl AsRef<Path>,
    adapter: impl AsRef<Path>,
    output: impl AsRef<Path>,
    options: &MergeOptions,
) -> Result<ResizeReport> {
    let (base, output, request) = (base.as_ref(), output.as_ref(), &options.0);
    let mut model = Model::unnamed(base)?;
    ensure!(
        !is_adapter(&model.weights),
        InvalidArgument,
        "expected a full model as the base, but {} is an adapter; give the base model first, and then the adapter",
        shown(base)
    );
    let Some(config) = model.config.as_ref().filter(|_| model.weights.is_folder) else {
        bail!(
            InvalidArgument,
            "the base must be a model folder that contains {CONFIG}, but {} is not one",
            shown(base)
        );
    };
    let adapter = Adapter::open(adapter.as_ref())?;
    let places = output.canonicalize().and_then(|output| Ok((output, adapter.folder().canonicalize()?)));
    ensure!(
        !places.is_ok_and(|(output, adapter)| adapter.starts_with(output)),
        InvalidArgument,
        "the output {} is the adapter's folder, or contains it; choose another output path",
        shown(output)
    );
    let mut amendments = Amendments::default();
    amendments.keep(CONFIG, config.text());
    // If adapter files were copied to the output, transformers would apply the adapter a second time.
    amendments.edits.tokens.left_out.extend([ADAPTER_CONFIG, ADAPTER_WEIGHTS].map(String::from));
    if !adapter.settings.unknown.is_empty() {
        amendments.report.warnings.push(format!(
            "{ADAPTER_CONFIG} has settings that this version of axtree does not know, so they were ignored: {}",
            some(adapter.settings.unknown.iter().map(quoted))
        ));
    }
    vocabulary::match_adapter(&mut model, &adapter, output, request, &mut amendments)?;
    tensors::merge(&mut model, &adapter, &mut amendments)?;
    heads::describe(&model, &adapter, &mut amendments)?;
    model.weights.depend_on(&adapter.weights);
    amendments.reported(|edits| rewrite(&model, output, request, edits))
}
