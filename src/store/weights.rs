//! The weights of a checkpoint: one file, or shards with their index.

use std::collections::HashMap;
use std::path::{Component, Path, PathBuf};

use super::handle::FilePool;
use super::header::{Header, MAX_TENSORS, StoredTensor, how_to_convert};
use super::json::JsonFile;
use super::output::parent;
use super::pickle;
use super::span::Span;
use super::stamp::Watched;
use super::text::{quoted, shown, some};
use crate::error::{Error, Result, bail, ensure};

const SINGLE: &str = "model.safetensors";
const INDEX: &str = "model.safetensors.index.json";
const PICKLE: &str = "pytorch_model.bin";
const PICKLE_INDEX: &str = "pytorch_model.bin.index.json";
const PICKLE_EXTENSIONS: [&str; 4] = ["bin", "pt", "pth", "ckpt"];
const WEIGHT_EXTENSIONS: [&str; 17] = [
    "safetensors",
    "bin",
    "gguf",
    "pt",
    "pth",
    "ckpt",
    "h5",
    "msgpack",
    "onnx",
    "onnx_data",
    "ot",
    "tflite",
    "mlmodel",
    "npz",
    "keras",
    "pb",
    "distcp",
];

/// One file of a checkpoint.
#[derive(Debug)]
pub(crate) struct ShardFile {
    /// Its path inside the folder.
    pub name: String,
    pub header: Header,
}

impl ShardFile {
    /// Opens a safetensors file or a pickle. The contents decide which it is, unless the name ends in `.safetensors`.
    fn open(name: String, path: &Path, pool: &FilePool) -> Result<Self> {
        let file = Span::open_in(path, pool)?;
        // No other reader would accept a pickle that is named like safetensors.
        let pickled = if name.ends_with(".safetensors") { None } else { pickle::read(&file)? };
        if pickled.is_none() && weight_format(&name).is_some_and(|kind| PICKLE_EXTENSIONS.contains(&kind)) {
            let opening = file.part(0, file.len().min(9)).read()?;
            ensure!(
                opening.starts_with(b"version h") || matches!(opening.get(8), Some(b'{' | b' ')),
                Checkpoint,
                "{} is truncated, or is neither a PyTorch `torch.save` file nor safetensors; download or copy it again",
                shown(path)
            );
        }
        Ok(Self { header: pickled.map_or_else(|| Header::of(&file), Ok)?, name })
    }

    /// The name of this shard in a copy of the model, which is always written as safetensors.
    pub fn output_name(&self) -> String {
        if self.header.is_pickle { as_safetensors(&self.name) } else { self.name.clone() }
    }
}

/// The name that transformers gives the safetensors form of a pickle or of its index.
fn as_safetensors(name: &str) -> String {
    let name = name.strip_prefix("pytorch_").filter(|rest| rest.starts_with("model")).unwrap_or(name);
    let mut parts: Vec<&str> = name.split('.').collect();
    match parts.iter().rposition(|part| PICKLE_EXTENSIONS.contains(part)).filter(|&position| position > 0) {
        Some(position) => parts[position] = "safetensors",
        None if is_index(name) => {}
        None => parts.push("safetensors"),
    }
    parts.join(".")
}

/// The open weights of a checkpoint.
#[derive(Debug)]
pub(crate) struct Weights {
    /// The file or folder that was opened. For an index, it is the index's folder.
    pub path: PathBuf,
    /// The path as it was given.
    pub given: PathBuf,
    pub is_folder: bool,
    /// In the order of their names.
    pub shards: Vec<ShardFile>,
    /// The index's name and content.
    pub index: Option<(String, JsonFile)>,
    /// The shard of each tensor and its position in that shard, by tensor name.
    pub(super) places: HashMap<String, (usize, usize)>,
    /// The files of other checkpoints that some tensors are computed from.
    pub(super) other_sources: Vec<Watched>,
    /// The state of the folder's top-level files, recorded before any of them was read.
    at_opening: HashMap<String, Watched>,
}

impl Weights {
    /// Opens a safetensors file, a pickle, a model folder, or the folder of an index, and reads the headers.
    pub fn open(given: &Path) -> Result<Self> {
        let is_file = !given.metadata().map_err(|cause| Error::io("read", given, cause))?.is_dir();
        let name = given.file_name().unwrap_or_default().to_string_lossy().into_owned();
        let is_index_file = is_file && is_index(&name);
        let (path, is_folder) = if is_index_file { (parent(given), true) } else { (given, !is_file) };
        let (mut shards, mut index, mut listed) = (Vec::new(), None, Vec::new());
        let (pool, mut at_opening) = (FilePool::default(), HashMap::new());
        if is_folder {
            let (names, _) = names_in(path)?;
            let watch = |name: &String| Some((name.clone(), Watched::new(path.join(name)).ok()?));
            at_opening.extend(names.iter().filter_map(watch));
            let main_file = match is_index_file {
                true => name,
                false => choose_weights(&names).map_err(|error| error.context(shown(path)))?.to_owned(),
            };
            let mut names = vec![main_file.clone()];
            if is_index(&main_file) {
                let file = JsonFile::read(&path.join(&main_file))?;
                listed = weight_map(&file).map_err(|error| error.context(shown(&path.join(&main_file))))?;
                names = shard_names(&listed);
                if let Some(missing) = names.iter().find(|name| !path.join(name).exists()) {
                    bail!(
                        Checkpoint,
                        "{} lists the shard {}, which is missing; download or copy that shard",
                        shown(&path.join(&main_file)),
                        quoted(missing)
                    );
                }
                index = Some((main_file, file));
            }
            for name in names {
                shards.push(ShardFile::open(name.clone(), &path.join(name), &pool)?);
            }
        } else {
            shards.push(ShardFile::open(name, path, &pool)?);
        }
        let mut weights = Self {
            path: path.into(),
            given: given.into(),
            is_folder,
            shards,
            index,
            places: HashMap::new(),
            other_sources: Vec::new(),
            at_opening,
        };
        weights.find_places(&listed).map_err(|error| error.context(shown(path)))?;
        Ok(weights)
    }

    /// Builds the lookup by tensor name, and checks it against the (tensor, shard) pairs that the index has `listed`.
    pub(super) fn find_places(&mut self, listed: &[(String, String)]) -> Result<()> {
        for (shard_number, shard) in self.shards.iter().enumerate() {
            for (position, tensor) in shard.header.tensors.iter().enumerate() {
                if let Some((first_shard, _)) = self.places.insert(tensor.entry.name.clone(), (shard_number, position))
                {
                    let (name, first_shard) = (quoted(&tensor.entry.name), quoted(&self.shards[first_shard].name));
                    ensure!(first_shard != quoted(&shard.name), Checkpoint, "{first_shard} has {name} twice");
                    bail!(Checkpoint, "{name} is in two shards, {first_shard} and {}", quoted(&shard.name));
                }
            }
        }
        ensure!(
            self.places.len() <= MAX_TENSORS,
            Checkpoint,
            "the checkpoint has more tensors than the limit, {MAX_TENSORS}"
        );
        for (tensor, shard) in listed {
            let is_there = self.places.get(tensor).is_some_and(|&(number, _)| self.shards[number].name == *shard);
            ensure!(
                is_there,
                Checkpoint,
                "the index says that {} is in {}, but that shard does not hold it",
                quoted(tensor),
                quoted(shard)
            );
        }
        Ok(())
    }

    /// All tensors, shard by shard in the headers' order.
    pub fn tensors(&self) -> impl Iterator<Item = &StoredTensor> {
        self.shards.iter().flat_map(|shard| &shard.header.tensors)
    }

    /// Whether the file at this path in the folder is a shard or the index.
    pub fn has_file(&self, name: &str) -> bool {
        self.shards.binary_search_by(|shard| shard.name.as_str().cmp(name)).is_ok()
            || self.index.as_ref().is_some_and(|(index_name, _)| index_name == name)
    }

    /// Watches a file in the folder, starting from its state when the weights were opened. If that state was not
    /// recorded, the watch starts now.
    pub fn watch(&self, name: &str) -> Result<Watched> {
        self.at_opening.get(name).cloned().map_or_else(|| Watched::new(self.path.join(name)), Ok)
    }

    /// Fails if a shard has been modified since it was opened, because the values that were read may then mix two
    /// versions.
    pub fn check_unchanged(&self) -> Result<()> {
        self.shards.iter().try_for_each(|shard| shard.header.file.check_unchanged())
    }

    /// The shards and the index, as they were when they were opened.
    pub fn watched(&self) -> Vec<Watched> {
        let index = self.index.as_ref().and_then(|(name, _)| self.at_opening.get(name));
        let shards = self.shards.iter().filter_map(|shard| shard.header.file.watched());
        shards.chain(index).chain(&self.other_sources).cloned().collect()
    }

    pub fn has_pickles(&self) -> bool {
        self.shards.iter().any(|shard| shard.header.is_pickle)
    }

    /// The index's name and content in a copy of the model.
    pub fn output_index(&self) -> Option<(String, JsonFile)> {
        let (name, mut index) = self.index.clone()?;
        if !self.has_pickles() {
            return Some((name, index));
        }
        let listed = self.shards.iter().flat_map(|shard| {
            shard.header.tensors.iter().map(|tensor| (tensor.entry.name.clone(), shard.output_name().into()))
        });
        index.set(&["weight_map"], &serde_json::Value::Object(listed.collect()));
        Some((as_safetensors(&name), index))
    }

    pub fn get(&self, name: &str) -> Option<&StoredTensor> {
        self.places.get(name).map(|&(shard, position)| &self.shards[shard].header.tensors[position])
    }
}

/// Lists a folder. It returns the sorted names, and separately a lossy form of the names that are not valid UTF-8.
pub(crate) fn names_in(folder: &Path) -> Result<(Vec<String>, Vec<String>)> {
    let failed = |cause| Error::io("read", folder, cause);
    let (mut names, mut undecodable) = (Vec::new(), Vec::new());
    for entry in folder.read_dir().map_err(failed)? {
        match entry.map_err(failed)?.file_name().into_string() {
            Ok(name) => names.push(name),
            Err(name) => undecodable.push(name.to_string_lossy().into_owned()),
        }
    }
    names.sort();
    Ok((names, undecodable))
}

/// If `name` is the name of an index, returns the extension of its shards. A variant such as `bf16` may come before or
/// after `index`.
fn indexed_extension(name: &str) -> Option<&str> {
    let parts: Vec<&str> = name.split('.').collect();
    match parts[..] {
        [_, .., extension, "index", "json"] if WEIGHT_EXTENSIONS.contains(&extension) => Some(extension),
        [_, .., extension, "index", _, "json"] | [_, .., extension, _, "index", "json"] => Some(extension),
        _ => None,
    }
}

pub(crate) fn is_index(name: &str) -> bool {
    matches!(indexed_extension(name), Some("safetensors" | "bin"))
}

pub(crate) fn is_shard(name: &str) -> bool {
    name.contains("-of-0")
}

/// Whether the file name suggests a small module that is trained on top of a model, such as `value_head.safetensors`.
pub(crate) fn is_head(name: &str) -> bool {
    let stem = name.strip_suffix(".safetensors").unwrap_or_default();
    ["head", "heads", "projector"].iter().any(|ending| stem.ends_with(ending))
}

/// Chooses the weights file or the index among the paths in a model's folder. Safetensors are preferred to pickles.
pub(crate) fn choose_weights(names: &[String]) -> Result<&str> {
    let top_level = || names.iter().map(String::as_str).filter(|name| !name.contains('/') && !name.starts_with('.'));
    let is_pickled_model = |name: &str| name.starts_with("pytorch_model") && weight_format(name) == Some("bin");
    let has_pickled_model = top_level().any(is_pickled_model);
    let is_addition = |name: &str| has_pickled_model && (is_head(name) || name.starts_with("adapter_model"));
    let is_safetensors = |name: &str| name.ends_with(".safetensors") && !is_addition(name);
    let is_variant = |name: &str| is_safetensors(name) && name.starts_with("model.") && !is_shard(name);
    // transformers looks for the plain names in this order too.
    let choices: [&dyn Fn(&str) -> bool; 10] = [
        &|name| name == SINGLE,
        &|name| name == INDEX,
        &|name| indexed_extension(name) == Some("safetensors"),
        &is_variant,
        &is_safetensors,
        &|name| name == PICKLE,
        &|name| name == PICKLE_INDEX,
        &is_index,
        &is_pickled_model,
        &|name| ["adapter_model.bin", "diffusion_pytorch_model.bin"].contains(&name),
    ];
    for is_candidate in choices {
        match top_level().filter(|name| is_candidate(name)).collect::<Vec<_>>()[..] {
            [] => {}
            [only] if !is_shard(only) => return Ok(only),
            ref candidates => {
                let expected = match weight_format(candidates[0]) {
                    Some("bin") => format!("`{PICKLE}` nor `{PICKLE_INDEX}`"),
                    _ => format!("`{SINGLE}` nor `{INDEX}`"),
                };
                let advice = match candidates.iter().any(|name| is_shard(name)) {
                    true => "restore the index, or give the path of a single file",
                    false => "give the path of the one that you mean",
                };
                bail!(
                    Checkpoint,
                    "the model has {} but neither {expected}; {advice}",
                    some(candidates.iter().map(quoted))
                )
            }
        }
    }
    let file_of_format = |kind: &'static str| Some((top_level().find(|name| weight_format(name) == Some(kind))?, kind));
    match WEIGHT_EXTENSIONS[1..].iter().copied().find_map(file_of_format) {
        Some((name, kind)) => {
            bail!(Checkpoint, "the model has {} and no safetensors; {}", quoted(name), how_to_convert(kind))
        }
        None => bail!(
            Checkpoint,
            "the model has no safetensors weights; expected `{SINGLE}`, `{PICKLE}`, or shards with their index"
        ),
    }
}

/// The tensors that an index lists, each with its shard.
pub(crate) fn weight_map(index: &JsonFile) -> Result<Vec<(String, String)>> {
    let Some(map) = index.get::<serde_json::Map<_, _>>(&["weight_map"]).filter(|map| !map.is_empty()) else {
        bail!(Checkpoint, "the index has no `weight_map` that lists tensors");
    };
    let pair = |(tensor, shard): (String, serde_json::Value)| {
        let Some(shard) = shard.as_str() else {
            bail!(Checkpoint, "in `weight_map`, the shard of {} is not a file name", quoted(tensor))
        };
        let shard = shard.trim_start_matches("./");
        ensure!(
            stays_inside(shard),
            Checkpoint,
            "the index lists the shard {}, which is outside its folder",
            quoted(shard)
        );
        Ok((tensor, shard.to_owned()))
    };
    map.into_iter().map(pair).collect()
}

/// The distinct shards of a [`weight_map`], sorted.
pub(crate) fn shard_names(listed: &[(String, String)]) -> Vec<String> {
    let names: std::collections::BTreeSet<_> = listed.iter().map(|(_, shard)| shard).collect();
    names.into_iter().cloned().collect()
}

/// Whether a relative path stays inside its folder, on every operating system.
pub(crate) fn stays_inside(name: &str) -> bool {
    let downward = Path::new(name).components().all(|part| matches!(part, Component::Normal(_)));
    downward && !name.is_empty() && !name.contains(['\\', '\0'])
}

/// The extension of the weight format, if `name` is a weights file or the index of one.
pub(crate) fn weight_format(name: &str) -> Option<&'static str> {
    let extension = indexed_extension(name).or_else(|| Some(name.rsplit_once('.')?.1))?;
    WEIGHT_EXTENSIONS.into_iter().find(|&known| known == extension && !is_training_state(name))
}

/// Whether a file holds training state that does not depend on the model's sizes, such as a learning rate schedule,
/// random seeds or the position in the data. These are the names that transformers and Accelerate use, with or without
/// a process number.
pub(crate) fn is_training_state(path: &str) -> bool {
    const STEMS: [&str; 7] =
        ["training_args", "scheduler", "scaler", "rng_state", "sampler", "dl_state_dict", "random_states"];
    let name = path.rsplit('/').next().unwrap_or(path);
    name.rsplit_once('.').is_some_and(|(stem, extension)| {
        let stem = stem.trim_end_matches(|c: char| c.is_ascii_digit() || c == '_');
        STEMS.contains(&stem) && ["bin", "pt", "pth", "pkl"].contains(&extension)
    })
}
