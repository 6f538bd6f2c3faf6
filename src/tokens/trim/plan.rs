//! Planning a trim: the ids that are kept, and the new tokenizer files.

use std::collections::HashMap;
use std::path::Path;

use super::corpus::Corpus;
use super::count::CorpusCounts;
use super::mentions::{Mentions, NewIds, renumber_listings, renumber_tokenizer};
use super::report::{CorpusLength, TrimReport};
use super::request::Trim;
use super::select::KeptTokens;
use crate::axis_map::model::Model;
use crate::checkpoint::{Certainty, Impact, ResizeReport, Severity};
use crate::error::{Result, bail, ensure};
use crate::folder::tokenizer::{Listings, TOKENIZER};
use crate::store::text::{quoted, some};
use crate::surgery::Edits;
use crate::tokens::Tokenizer;
use crate::tokens::vocabulary::{CompanionFiles, SentencePiece, TokenizerKind, Vocabulary};

/// If the corpus grows by this percentage or more, most words are split into pieces that the model never saw them in.
const LARGE_GROWTH: f64 = 25.0;

/// A model's tokenizer, and everything that refers to its ids.
pub(super) struct SourceTokenizer<'a> {
    folder: &'a Path,
    listings: Listings,
    model: Vocabulary,
    /// The tokenizer with an empty vocabulary, for its normalizer and pre-tokenizer. Its ids for added tokens are not
    /// the real ones, which are in `added`.
    pipeline: Tokenizer,
    added: HashMap<String, u32>,
    sentencepieces: Vec<(String, SentencePiece)>,
    mentions: Mentions,
    /// The number of tokens, including added tokens.
    tokens: usize,
    /// The size of the model's `vocab` axis.
    rows: usize,
    /// The number of leading ids that must not move.
    fixed_ids: usize,
}

impl<'a> SourceTokenizer<'a> {
    pub fn read(checkpoint: &Model, folder: &'a Path, rows: usize) -> Result<Self> {
        let mut listings = Listings::read(folder)?;
        let model = Vocabulary::read(&listings)?;
        listings.tokenizer = model.skeleton.clone();
        listings.tokenizer.set(&["model"], &serde_json::json!({ "type": "BPE", "vocab": {}, "merges": [] }));
        let pipeline = Tokenizer::from_listings(&listings)?;

        // As when loading, added tokens that are not in the base vocabulary are numbered in order after its last piece.
        let (mut in_order, mut next_ids) = (pipeline.added().collect::<Vec<_>>(), model.len() as u32..);
        in_order.sort_by_key(|&(id, _)| id);
        let numbered = |word: &String| Some((word.clone(), model.id(word).or_else(|| next_ids.next())?));
        let added: HashMap<_, _> = in_order.into_iter().map(|(_, token)| &token.content).filter_map(numbered).collect();
        listings.check_ids(|word| added.get(word).copied())?;

        let read = |name: String| SentencePiece::read(&folder.join(&name), &model).map(|file| (name, file));
        let binary = CompanionFiles::names(folder)?
            .into_iter()
            .filter(|name| !name.ends_with(".json") && !name.ends_with(".txt"));
        let sentencepieces = binary.filter_map(read).collect();
        // transformers' Unigram tokenizer classes hard-code the id of the unknown token.
        let unknown = model.unknown.filter(|_| model.kind == TokenizerKind::Unigram).map(|id| id as usize);
        let fixed_ids = unknown.max(checkpoint.padding_before_positions()).map_or(0, |id| id + 1);
        let (tokens, mentions) = (next_ids.start as usize, Mentions::read(checkpoint, folder, rows)?);
        Ok(Self {
            folder,
            listings,
            model,
            pipeline,
            added,
            sentencepieces,
            mentions,
            tokens,
            rows,
            fixed_ids: fixed_ids.min(tokens),
        })
    }

    /// Chooses the tokens, and returns the edits and the report. The ids in `listed` are always kept. The report's
    /// `resize` field holds only notes and warnings so far.
    pub fn trimmed(self, request: &Trim, listed: &[u32]) -> Result<(Edits, TrimReport)> {
        let mut report = TrimReport { old_tokens: self.tokens, ..TrimReport::default() };
        let min_count = request.min_count.max(1);
        if let Some(size) = request.size {
            let tokens = self.tokens;
            ensure!(size <= tokens, InvalidArgument, "cannot trim to {size} tokens: the tokenizer has only {tokens}");
        }
        let mut counts = self.count(request, &mut report.resize)?;
        let mut selection = self.required();
        selection.keep_reachable(listed.iter().copied(), usize::MAX);
        if counts.is_some() || request.size.is_some() {
            selection.keep_reachable(self.pieces_of_prompts()?, usize::MAX);
            selection.keep_by_use(counts.as_ref().map_or(&[], |counts| &counts.uses), min_count, request.size)?;
        } else if selection.count() > listed.len() {
            report.resize.notes.push(format!(
                "kept {} more than the {} listed, because the tokenizer needs them: special tokens, tokens that the \
                 configs refer to, byte tokens, and intermediate tokens of BPE merges",
                selection.count() - listed.len(),
                listed.len()
            ));
        }
        self.warn_of_lost_characters(&selection, &mut report.resize);
        report.kept = selection.ordered(listed);
        self.check_order(&report.kept)?;

        let new_ids = NewIds::new(&report.kept, self.rows.max(self.tokens));
        let pieces = report.kept.partition_point(|&id| (id as usize) < self.model.len());
        let trimmed = self.model.subset(&report.kept[..pieces]);
        if let Some(counts) = &mut counts {
            let is_exact = (0..).zip(&counts.uses).all(|(id, &uses)| uses == 0 || new_ids.get(id).is_some());
            let (old, new) = (counts.length, if is_exact { counts.length } else { counts.length_with(&trimmed)? });
            let length = *report.corpus.insert(CorpusLength { old: old.tokens, new: new.tokens });
            if !is_exact {
                report.resize.warn(retokenization_warning(length, new.unknown.saturating_sub(old.unknown)));
            }
        }
        let edits = self.edits(trimmed, &new_ids, &mut report)?;
        Ok((edits, report))
    }

    fn count(&self, request: &Trim, report: &mut ResizeReport) -> Result<Option<CorpusCounts>> {
        if request.files.is_empty() {
            return Ok(None);
        }
        let mut corpus = Corpus::new(&request.files, &request.fields, request.progress.as_deref())?;
        let may_drop_used = request.size.is_some() || request.min_count > 1;
        let counts = CorpusCounts::of(&mut corpus, &self.pipeline, &self.model, may_drop_used)?;
        ensure!(
            counts.length.tokens > 0,
            InvalidArgument,
            "the corpus has no text, so there is nothing to choose the kept tokens by"
        );
        report.warnings.extend(corpus.warnings);
        Ok(Some(counts))
    }

    /// The tokens that are kept whatever the corpus holds.
    fn required(&self) -> KeptTokens<'_> {
        let ids = self.rows.max(self.tokens);
        let mut selection = KeptTokens::new(&self.model, ids);
        selection.keep((0..self.fixed_ids as u32).chain(self.added.values().copied()));
        selection.keep(self.sentencepieces.iter().flat_map(|(_, file)| file.reserved()));
        let mentioned = self.mentions.ids(&self.model.skeleton).into_iter().filter(|&id| id < ids);
        selection.keep_reachable(mentioned.map(|id| id as u32), usize::MAX);
        selection
    }

    /// The pieces of the text that surrounds a user's input and so is in no corpus: the chat template, and prompts.
    fn pieces_of_prompts(&self) -> Result<Vec<u32>> {
        let mut texts = self.mentions.prompts.clone();
        if let Some(source) = self.listings.chat_template()? {
            // A template that fails to render is no reason to refuse the trim.
            let template = self.pipeline.clone().with_chat_template(&source).chat_template();
            texts.extend(template.and_then(|template| template.render(".")).ok());
            texts.extend(["system", "user", "assistant"].map(String::from));
        }
        let mut pieces = Vec::new();
        for text in texts {
            self.pipeline.for_each_word(text.trim_end_matches(' '), |word| pieces.extend(self.model.split(word)))?;
        }
        Ok(pieces)
    }

    fn warn_of_lost_characters(&self, selection: &KeptTokens, report: &mut ResizeReport) {
        let lost = selection.lost_characters();
        if self.model.kind == TokenizerKind::WordLevel {
            report.warnings.push(
                "this tokenizer has only whole words, so each dropped word is now encoded as the unknown token".into(),
            );
        } else if !lost.is_empty() {
            report.warnings.push(format!(
                "{} single-character tokens were dropped ({}), so those characters are now encoded as the unknown \
                 token; keeping them all takes {} tokens",
                lost.len(),
                some(lost.iter().map(|&id| quoted(self.model.piece(id)))),
                selection.count() + lost.len()
            ));
        }
    }

    /// Checks that the new order moves no id that must stay, and keeps added tokens and padding last.
    fn check_order(&self, kept: &[u32]) -> Result<()> {
        if let Some((id, replacement)) =
            (0..self.fixed_ids as u32).zip(kept).find(|(id, replacement)| id != *replacement)
        {
            bail!(
                InvalidArgument,
                "the ids below {} must keep their positions, because transformers or the model's position embeddings \
                 rely on them, but {replacement} would take the place of {id}; list them first, and in order",
                self.fixed_ids
            );
        }
        let first_added = self.model.len().min(self.rows) as u32;
        if let Some(pair) = kept.windows(2).find(|pair| pair[0] >= first_added && pair[0] > pair[1]) {
            bail!(
                InvalidArgument,
                "the ids from {first_added} on are added tokens or padding, which must come last and in order, but {} \
                 is listed before {}",
                pair[0],
                pair[1]
            );
        }
        Ok(())
    }

    /// The new tokenizer files and config values for the `trimmed` vocabulary.
    fn edits(self, mut trimmed: Vocabulary, new_ids: &NewIds, report: &mut TrimReport) -> Result<Edits> {
        let mut edits = Edits::default();
        renumber_tokenizer(&mut trimmed.skeleton, new_ids);
        edits.files.push((TOKENIZER.into(), trimmed.to_json().text().into()));
        edits.files.extend(renumber_listings(&self.listings, new_ids)?);
        let mut companions = CompanionFiles::of(self.folder, &self.model, &trimmed)?;
        for (name, file) in self.sentencepieces {
            let Some(bytes) = file.subset(|id| new_ids.get(id)) else { continue };
            companions.stale.retain(|stale| *stale != name);
            edits.tokens.binary_files.push((name, bytes));
        }
        report.resize.warnings.extend(companions.warning());
        edits.files.extend(companions.rewritten);
        let binary_names = edits.tokens.binary_files.iter().map(|(name, _)| name);
        report.files = edits.files.iter().map(|(name, _)| name).chain(binary_names).cloned().collect();
        edits.tokens.follows_ids = true;
        edits.tokens.left_out = companions.stale;
        edits.tokens.settings = self.mentions.renumbered(new_ids);
        Ok(edits)
    }
}

/// The warning for when tokens that the corpus uses are dropped.
fn retokenization_warning(length: CorpusLength, more_unknown: u64) -> Impact {
    let unknown_share = 100.0 * more_unknown as f64 / length.new as f64;
    let severity = if length.growth().max(unknown_share) < LARGE_GROWTH { Severity::Small } else { Severity::Large };
    let unknown = match more_unknown {
        0 => String::new(),
        count => format!("; {count} more of the corpus's tokens are unknown"),
    };
    let warning = "some tokens that the corpus uses were dropped, so text that contains them is tokenized \
                   differently, and the model's outputs for that text change";
    Impact::new(severity, Certainty::Typical, format!("{warning}{unknown}"))
}
