//! The pieces, scores and merges of `tokenizer.json`: reading, changing and writing them.

use std::fmt::Display;

use rustc_hash::FxHashMap;
use serde::Deserialize;
use serde_json::value::RawValue;
use serde_json::{Map, Value, json};

use crate::error::{Result, ensure};
use crate::folder::tokenizer::{Listings, TOKENIZER, damaged};
use crate::store::json::{JsonFile, members};
use crate::store::text::quoted;

/// The algorithm that splits a word into pieces.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Deserialize)]
pub(crate) enum TokenizerKind {
    #[serde(rename = "BPE")]
    Bpe,
    Unigram,
    WordLevel,
    WordPiece,
}

/// The settings in the `model` section. Older files omit the type.
#[derive(Clone, Deserialize)]
pub(super) struct VocabularyOptions {
    #[serde(rename = "type")]
    kind: Option<TokenizerKind>,
    unk_id: Option<u32>,
    unk_token: Option<String>,
    continuing_subword_prefix: Option<String>,
    end_of_word_suffix: Option<String>,
    pub max_input_chars_per_word: Option<usize>,
    pub fuse_unk: Option<bool>,
    byte_fallback: Option<bool>,
    ignore_merges: Option<bool>,
}

/// A BPE merge, by the ids of its two inputs and its result.
#[derive(Clone, Copy)]
pub(super) struct BpeMerge {
    pub pair: [u32; 2],
    pub result: u32,
}

/// A merge as `tokenizer.json` writes it.
#[derive(Deserialize)]
#[serde(untagged)]
enum WrittenMerge {
    Joined(String),
    Pair(String, String),
}

/// A tokenizer's base vocabulary. It does not include added tokens, unless they are also pieces.
#[derive(Clone)]
pub(crate) struct Vocabulary {
    pub kind: TokenizerKind,
    /// The pieces, indexed by id.
    pub pieces: Vec<String>,
    /// The Unigram scores, indexed by id. It is empty for the other kinds.
    pub scores: Vec<f64>,
    pub unknown: Option<u32>,
    /// `tokenizer.json` without its pieces and merges.
    pub skeleton: JsonFile,
    pub(super) options: VocabularyOptions,
    /// The merges, indexed by rank.
    pub(super) merges: Vec<BpeMerge>,
    pub(super) ranks: FxHashMap<[u32; 2], u32>,
    lowest_score: f64,
    /// The length of the longest piece, in bytes.
    pub(super) longest: usize,
    ids: FxHashMap<String, u32>,
    /// Whether merges are written as pairs. Versions of `tokenizers` before 0.20 read only merges that are joined by a
    /// space.
    writes_pairs: bool,
}

type ParseError = Box<dyn std::error::Error>;

impl Vocabulary {
    pub fn read(listings: &Listings) -> Result<Self> {
        Self::parse(listings.tokenizer.text()).map_err(|cause| damaged(&listings.path(TOKENIZER), cause))
    }

    fn parse(text: &str) -> Result<Self, ParseError> {
        fn find<'a>(members: &[(String, &'a str)], key: &str) -> Option<&'a str> {
            members.iter().rfind(|(name, _)| name == key).map(|&(_, value)| value)
        }
        let model = find(&members(text, usize::MAX)?, "model").ok_or("it has no `model`")?;
        let model = members(model, usize::MAX)?;
        let (pieces, merges) = (find(&model, "vocab").ok_or("its model has no `vocab`")?, find(&model, "merges"));
        let skeleton = JsonFile::parse(without(text, [pieces].into_iter().chain(merges)))?;
        let options: VocabularyOptions = serde_json::from_value(skeleton.get(&["model"]).unwrap_or_default())?;
        let kind = options.kind.unwrap_or(match merges {
            Some(_) => TokenizerKind::Bpe,
            None if pieces.starts_with('[') => TokenizerKind::Unigram,
            None if options.continuing_subword_prefix.is_some() => TokenizerKind::WordPiece,
            None => TokenizerKind::WordLevel,
        });
        let mut vocabulary = Self::empty(kind, skeleton, options);
        match kind {
            TokenizerKind::Unigram => vocabulary.read_scored(pieces)?,
            _ => vocabulary.read_numbered(pieces)?,
        }
        vocabulary.read_merges(merges.filter(|_| kind == TokenizerKind::Bpe).unwrap_or("[]"))?;
        let by_name = || vocabulary.id(vocabulary.options.unk_token.as_ref()?);
        vocabulary.unknown = vocabulary.options.unk_id.or_else(by_name);
        match vocabulary.unknown.filter(|&id| id as usize >= vocabulary.len()) {
            Some(id) => {
                Err(format!("`unk_id` is {id}, but the vocabulary has only {} entries", vocabulary.len()).into())
            }
            None => Ok(vocabulary),
        }
    }

    fn empty(kind: TokenizerKind, skeleton: JsonFile, options: VocabularyOptions) -> Self {
        Self {
            kind,
            pieces: Vec::new(),
            scores: Vec::new(),
            unknown: None,
            skeleton,
            options,
            merges: Vec::new(),
            ranks: FxHashMap::default(),
            lowest_score: f64::INFINITY,
            longest: 0,
            ids: FxHashMap::default(),
            writes_pairs: false,
        }
    }

    /// Reads Unigram's list of pieces and scores.
    fn read_scored(&mut self, text: &str) -> Result<(), ParseError> {
        let pieces: Vec<(String, &RawValue)> = serde_json::from_str(text)?;
        self.ids.reserve(pieces.len());
        for (piece, written) in pieces {
            // serde_json's float parser may be off by one unit in the last place.
            let score = written.get().parse().ok().filter(|score: &f64| score.is_finite());
            let score = score
                .ok_or_else(|| format!("the score of {} is {written}, which is not a finite number", quoted(&piece)))?;
            self.push(piece, score);
        }
        Ok(())
    }

    /// Reads a table that maps pieces to ids, which must be consecutive.
    fn read_numbered(&mut self, text: &str) -> Result<(), ParseError> {
        let mut pieces: Vec<(String, u32)> = serde_json::from_str::<FxHashMap<_, _>>(text)?.into_iter().collect();
        pieces.sort_unstable_by_key(|&(_, id)| id);
        self.ids.reserve(pieces.len());
        for (piece, id) in pieces {
            if id as usize != self.len() {
                let (piece, next) = (quoted(piece), self.len());
                return Err(
                    format!("its ids have a gap or repeat: {piece} has the id {id}, but {next} was expected").into()
                );
            }
            self.push(piece, 0.0);
        }
        Ok(())
    }

    fn read_merges(&mut self, text: &str) -> Result<(), ParseError> {
        for merge in serde_json::from_str::<Vec<WrittenMerge>>(text)? {
            let (left, right) = match &merge {
                WrittenMerge::Joined(line) if line.starts_with("#version") => continue,
                WrittenMerge::Joined(line) => {
                    line.split_once(' ').ok_or_else(|| format!("the merge {} has no space in it", quoted(line)))?
                }
                WrittenMerge::Pair(left, right) => (left.as_str(), right.as_str()),
            };
            self.writes_pairs |= matches!(merge, WrittenMerge::Pair(..));
            let id = |piece: &str| {
                self.id(piece).ok_or_else(|| format!("a merge needs {}, which is not in the vocabulary", quoted(piece)))
            };
            let pair = [id(left)?, id(right)?];
            let result = id(&self.joined(pair))?;
            self.push_merge(pair, result);
        }
        Ok(())
    }

    pub fn len(&self) -> usize {
        self.pieces.len()
    }

    pub fn id(&self, piece: &str) -> Option<u32> {
        self.ids.get(piece).copied()
    }

    pub fn piece(&self, id: u32) -> &str {
        &self.pieces[id as usize]
    }

    pub fn lowest_score(&self) -> f64 {
        self.lowest_score
    }

    /// The prefix of a piece that continues a word, such as `##`.
    pub fn prefix(&self) -> &str {
        self.options.continuing_subword_prefix.as_deref().unwrap_or_default()
    }

    /// The suffix of a piece that ends a word, such as `</w>`.
    pub fn suffix(&self) -> &str {
        self.options.end_of_word_suffix.as_deref().unwrap_or_default()
    }

    /// Whether a character that has no piece is encoded as byte pieces, such as `<0x0A>`.
    pub fn falls_back_on_bytes(&self) -> bool {
        self.options.byte_fallback == Some(true)
    }

    /// Whether a word that is itself a piece is looked up directly, without merges.
    pub fn looks_up_words(&self) -> bool {
        self.kind != TokenizerKind::Bpe || self.options.ignore_merges == Some(true)
    }

    /// Whether the pieces are written in the 256 characters that byte-level BPE uses for bytes.
    pub fn is_byte_level(&self) -> bool {
        ["normalizer", "pre_tokenizer"].iter().flat_map(|part| self.steps(part)).any(|step| step == "ByteLevel")
    }

    /// The types of the steps of the `normalizer` or the `pre_tokenizer`, in order.
    pub fn steps(&self, part: &str) -> Vec<String> {
        fn types(step: &Value) -> Vec<String> {
            match step.get("normalizers").or(step.get("pretokenizers")).and_then(Value::as_array) {
                Some(steps) => steps.iter().flat_map(types).collect(),
                None if step.is_null() => Vec::new(),
                None => vec![step["type"].as_str().unwrap_or_default().into()],
            }
        }
        types(&self.skeleton.get(&[part]).unwrap_or_default())
    }

    /// The text of the piece that merging `pair` produces.
    pub fn joined(&self, pair: [u32; 2]) -> String {
        let [left, right] = pair.map(|id| self.piece(id));
        [left, right.strip_prefix(self.prefix()).unwrap_or(right)].concat()
    }

    /// Adds a piece, and returns its id. Only Unigram keeps the score.
    pub fn push(&mut self, piece: String, score: f64) -> u32 {
        let id = self.len() as u32;
        if self.kind == TokenizerKind::Unigram {
            self.scores.push(score);
            self.lowest_score = self.lowest_score.min(score);
        }
        self.longest = self.longest.max(piece.len());
        self.ids.insert(piece.clone(), id);
        self.pieces.push(piece);
        id
    }

    /// Adds a merge with a lower priority than all existing merges.
    pub fn push_merge(&mut self, pair: [u32; 2], result: u32) {
        self.writes_pairs |= pair.iter().any(|&id| self.pieces[id as usize].contains(' '));
        self.ranks.insert(pair, self.merges.len() as u32);
        self.merges.push(BpeMerge { pair, result });
    }

    /// Turns the added tokens that follow the last piece into pieces, with the same ids. Loading numbers such tokens
    /// from the end of the base vocabulary, so a new piece would otherwise shift them all.
    pub fn absorb(&mut self, added: impl IntoIterator<Item = (u32, impl Display)>) -> Result<()> {
        let mut trailing: Vec<_> = added.into_iter().filter(|&(id, _)| id as usize >= self.len()).collect();
        trailing.sort_by_key(|&(id, _)| id);
        for (id, token) in trailing {
            let next = self.push(token.to_string(), 0.0);
            ensure!(id == next, Tokenizer, "the tokenizer's ids have a gap: no token has the id {next}");
        }
        Ok(())
    }

    /// The vocabulary with only the pieces in `kept`, numbered in that order, and the merges that use only those
    /// pieces.
    pub fn subset(&self, kept: &[u32]) -> Self {
        let mut subset = Self::empty(self.kind, self.skeleton.clone(), self.options.clone());
        let mut new_ids = vec![None; self.len()];
        for &id in kept {
            let score = self.scores.get(id as usize).copied().unwrap_or_default();
            new_ids[id as usize] = Some(subset.push(self.piece(id).into(), score));
        }
        for BpeMerge { pair: [left, right], result } in &self.merges {
            if let [Some(left), Some(right), Some(result)] = [left, right, result].map(|&id| new_ids[id as usize]) {
                subset.push_merge([left, right], result);
            }
        }
        subset.unknown = self.unknown.and_then(|id| new_ids[id as usize]);
        subset.writes_pairs = self.writes_pairs;
        subset
    }

    /// The JSON table that maps each piece to its id.
    pub(super) fn table(&self) -> Value {
        self.pieces.iter().cloned().zip((0..).map(|id: u32| id.into())).collect::<Map<_, _>>().into()
    }

    /// The merges as pairs of pieces.
    pub(super) fn merged_pieces(&self) -> impl Iterator<Item = [&str; 2]> {
        self.merges.iter().map(|merge| merge.pair.map(|id| self.piece(id)))
    }

    /// The whole of `tokenizer.json`.
    pub fn to_json(&self) -> JsonFile {
        let mut file = self.skeleton.clone();
        match (self.kind, self.unknown) {
            (_, None) => {}
            (TokenizerKind::Unigram, Some(id)) => file.set(&["model", "unk_id"], &id.into()),
            (_, Some(id)) => file.set(&["model", "unk_token"], &self.piece(id).into()),
        }
        let pieces = match self.kind {
            TokenizerKind::Unigram => self.pieces.iter().zip(&self.scores).map(|piece| json!(piece)).collect(),
            _ => self.table(),
        };
        file.set(&["model", "vocab"], &pieces);
        if self.kind == TokenizerKind::Bpe {
            let written = |pair: [&str; 2]| if self.writes_pairs { json!(pair) } else { pair.join(" ").into() };
            file.set(&["model", "merges"], &self.merged_pieces().map(written).collect());
        }
        file
    }
}

/// `text` with each of `values`, which must be slices of it, replaced by an empty list.
fn without<'a>(text: &'a str, values: impl Iterator<Item = &'a str>) -> String {
    let mut places: Vec<_> = values.map(|value| (value.as_ptr().addr() - text.as_ptr().addr(), value.len())).collect();
    places.sort_unstable();
    let (mut result, mut end) = (String::new(), 0);
    for (start, len) in places {
        result.extend([&text[end..start], "[]"]);
        end = start + len;
    }
    result + &text[end..]
}
