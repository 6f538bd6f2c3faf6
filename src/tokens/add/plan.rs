//! Planning an addition: the new tokens, how their rows are initialized, and the new tokenizer files.

use std::collections::HashSet;
use std::path::Path;

use super::report::{AddTokensReport, SkipReason};
use super::request::AddTokens;
use super::roles::{RoleAssignment, TokenRole};
use super::round_trip::RoundTrips;
use super::{choose, register, rows, words};
use crate::axis_map::model::Model;
use crate::checkpoint::{Certainty, Impact, Severity};
use crate::error::{Result, bail, ensure};
use crate::folder::tokenizer::{Listings, TOKENIZER};
use crate::store::json::JsonFile;
use crate::store::text::{quoted, some};
use crate::surgery::Edits;
use crate::tokens::Tokenizer;
use crate::tokens::vocabulary::{CompanionFiles, TokenizerKind, Vocabulary};

/// The tokenizer and its files while they are being modified.
struct TokenizerDraft<'a> {
    folder: &'a Path,
    /// Its `tokenizer` field holds the new `tokenizer.json`.
    listings: Listings,
    tokenizer: Tokenizer,
    edits: Edits,
    /// Its `resize` field holds only notes and warnings so far.
    report: AddTokensReport,
}

/// Plans the edits for `request`. The tokenizer is large, so it is dropped here, before any tensor is read.
pub(super) fn plan(model: &Model, folder: &Path, rows: usize, request: &AddTokens) -> Result<(Edits, AddTokensReport)> {
    check(request)?;
    let listings = Listings::read(folder)?;
    let tokenizer = Tokenizer::from_listings(&listings)?;
    listings.check_ids(|word| tokenizer.token_id(word))?;
    let initializer = rows::RowInitializer::new(&request.init, &request.like_texts, &tokenizer, rows)?;
    let all_words: Vec<String> =
        request.words.iter().chain(request.roles.iter().map(|(_, token)| token)).cloned().collect();
    let round_trips = RoundTrips::before(&tokenizer, &all_words)?;

    let old_file = listings.tokenizer.clone();
    let mut draft =
        TokenizerDraft { folder, listings, tokenizer, edits: Edits::default(), report: AddTokensReport::default() };
    let (words, unknown) = draft.add_tokens(model, request)?;
    draft.extend_model(&words, unknown)?;

    let TokenizerDraft { listings, tokenizer, mut edits, mut report, .. } = draft;
    if listings.tokenizer.text() != old_file.text() {
        edits.files.insert(0, (TOKENIZER.into(), listings.tokenizer.text().into()));
    }
    report.files = edits.files.iter().map(|(name, _)| name.clone()).collect();
    report.damaged = round_trips.damaged(&tokenizer, &report.added)?;
    report.warn_of_round_trip_failures();
    edits.rows = initializer.rows(&report.added, &report.parts);
    Ok((edits, report))
}

/// Rejects a request that is empty or contradicts itself.
fn check(request: &AddTokens) -> Result<()> {
    let has_words = request.words.iter().any(|word| !word.trim().is_empty());
    ensure!(
        has_words || !request.roles.is_empty(),
        InvalidArgument,
        "there are no tokens to add; give at least one token that is not blank"
    );
    ensure!(
        !(request.special && request.as_words),
        InvalidArgument,
        "tokens cannot be added both as special tokens and as words of the base vocabulary; add the two kinds in two \
         runs"
    );
    for (index, (role, token)) in request.roles.iter().enumerate() {
        let is_disputed = request.roles[..index]
            .iter()
            .any(|(earlier_role, earlier_token)| earlier_role == role && earlier_token != token);
        ensure!(
            !is_disputed,
            InvalidArgument,
            "the role `{}` is given to more than one token; choose one",
            role.name()
        );
        ensure!(!token.trim().is_empty(), InvalidArgument, "the token for the role `{}` is blank", role.name());
    }
    let tokens: HashSet<&String> = request.words.iter().chain(request.roles.iter().map(|(_, token)| token)).collect();
    match request.like_texts.iter().find(|(token, _)| !tokens.contains(token)) {
        Some((token, _)) => {
            bail!(
                InvalidArgument,
                "{} has a text to initialize it from, but is not among the tokens to add; add it too, or check its \
                 spelling",
                quoted(token)
            )
        }
        None => Ok(()),
    }
}

impl TokenizerDraft<'_> {
    /// Registers the added tokens and assigns the roles. It returns the work that is left for the base vocabulary: the
    /// words to insert, and the id of the new unknown token, if there is one.
    fn add_tokens(&mut self, model: &Model, request: &AddTokens) -> Result<(Vec<String>, Option<u32>)> {
        let has_role = |word: &str| request.roles.iter().any(|(_, token)| token == word);
        let (words, mut tokens): (Vec<_>, Vec<_>) =
            request.words.iter().cloned().partition(|word| request.as_words && !has_role(word));
        for (_, token) in &request.roles {
            if !tokens.contains(token) && self.tokenizer.token_id(token).is_none() {
                tokens.push(token.clone());
            }
        }
        let (added, skipped) = choose::choose(&mut self.tokenizer, &tokens, |word| request.special || has_role(word))?;
        (self.report.added, self.report.skipped) = (added, skipped);

        let assignments = request.roles.iter().map(|(role, token)| self.assignment(*role, token));
        let assignments = assignments.collect::<Result<Vec<_>>>()?;
        let promoted = self.make_special(&assignments)?;
        if !self.report.added.is_empty() || !promoted.is_empty() {
            let extra_special = self.report.added.iter().filter(|token| request.special && !has_role(&token.text));
            let extra_special: Vec<&str> = extra_special.map(|token| token.text.as_str()).collect();
            self.edits.files = register::files(&self.listings, &self.tokenizer, &promoted, &extra_special)?;
            if let Some(position) = self.edits.files.iter().position(|(name, _)| name == TOKENIZER) {
                let (_, text) = self.edits.files.remove(position);
                self.listings.tokenizer = JsonFile::parse(text)?;
            }
        }
        for assignment in &assignments {
            assignment.set_in_configs(model, &self.listings, &mut self.edits)?;
            assignment.set_in_tokenizer(model, &self.tokenizer, &mut self.listings.tokenizer, &mut self.edits);
            let is_new = self.report.added.iter().any(|token| token.id == assignment.id);
            if is_new && matches!(assignment.role, TokenRole::Eos | TokenRole::Bos | TokenRole::Mask) {
                self.report.resize.warn(Impact::unknown(format!(
                    "the model has not been trained with {} as its `{}` token; fine-tune it before relying on that \
                     token",
                    quoted(assignment.token),
                    assignment.role.name()
                )));
            }
        }
        let unknown = assignments.iter().find(|assignment| assignment.role == TokenRole::Unk).map(|unknown| unknown.id);
        Ok((words, unknown.filter(|&id| self.tokenizer.unknown_id().is_some_and(|old| old != id))))
    }

    /// Looks up the id of the token that gets `role`.
    fn assignment<'a>(&self, role: TokenRole, token: &'a str) -> Result<RoleAssignment<'a>> {
        if let Some(id) = self.tokenizer.token_id(token) {
            return Ok(RoleAssignment { role, token, id });
        }
        let reason = self.report.skipped.iter().find(|skipped| skipped.text == token).map(|skipped| skipped.reason);
        let spelling = if let Some(SkipReason::OneToken(id)) = reason { self.tokenizer.base_token(id) } else { None };
        bail!(
            InvalidArgument,
            "cannot give {} the role `{}`: the tokenizer encodes that text as a token with a different spelling{}",
            quoted(token),
            role.name(),
            spelling.map(|spelling| format!("; to use that token, write {}", quoted(spelling))).unwrap_or_default()
        )
    }

    /// Makes special tokens of the ordinary vocabulary entries that get a role, as transformers would when loading. It
    /// returns their ids.
    fn make_special(&mut self, assignments: &[RoleAssignment]) -> Result<Vec<u32>> {
        let mut promoted = Vec::new();
        for &RoleAssignment { token, id, .. } in assignments {
            if self.tokenizer.added().all(|(added_id, _)| added_id != id) {
                self.tokenizer.add([tokenizers::AddedToken::from(token, true)])?;
                promoted.push(id);
                self.report.resize.warnings.push(format!(
                    "{} was an ordinary token and is now a special token, so it is split off wherever its text \
                     appears, even inside a word",
                    quoted(token)
                ));
            }
        }
        Ok(promoted)
    }

    /// Inserts `words` into the base vocabulary, and sets its `unknown` token.
    fn extend_model(&mut self, words: &[String], unknown: Option<u32>) -> Result<()> {
        if words.is_empty() && unknown.is_none() {
            return Ok(());
        }
        let old = Vocabulary::read(&self.listings)?;
        let mut new = old.clone();
        new.absorb(self.tokenizer.added().map(|(id, token)| (id, &token.content)))?;
        let mut inserted = words::insert(&mut new, &self.tokenizer, words)?;
        self.report.skipped.append(&mut inserted.skipped);
        if inserted.added.is_empty() && unknown.is_none() {
            return Ok(());
        }
        new.unknown = unknown.or(new.unknown);
        if unknown.is_some() && new.kind == TokenizerKind::Unigram {
            self.report.resize.warnings.push(
                "most of transformers' Unigram tokenizer classes hard-code the id of the old unknown token, and will \
                 still use it for text that they cannot encode"
                    .into(),
            );
        }
        let companions = CompanionFiles::of(self.folder, &old, &new)?;
        self.report.resize.warnings.extend(companions.warning());
        self.edits.files.extend(companions.rewritten);
        self.edits.tokens.left_out = companions.stale;
        self.listings.tokenizer = new.to_json();
        drop((old, new));

        self.tokenizer = Tokenizer::from_listings(&self.listings)?;
        inserted.confirm(&self.tokenizer)?;
        if !inserted.ambiguous_parts.is_empty() {
            let texts = inserted.ambiguous_parts.iter().map(|&id| self.tokenizer.decode(&[id]).map(quoted));
            let texts = texts.collect::<Result<Vec<_>>>()?;
            let warning = format!(
                "text without the new words is tokenized as before, unless it contains one of these parts of them, \
                 which may now become a new token in other words too: {}",
                some(texts)
            );
            self.report.resize.warn(Impact::new(Severity::Small, Certainty::Typical, warning));
        }
        self.report.added.extend(inserted.added);
        self.report.parts = inserted.parts;
        Ok(())
    }
}
