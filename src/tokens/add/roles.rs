//! Assigning a role, such as `pad` or `eos`, to a token in the tokenizer's files and in the configs.

use serde_json::{Value, json};

use crate::axis_map::model::Model;
use crate::error::{Result, ensure};
use crate::folder::config::{ConfigScope, ModelConfig};
use crate::folder::tokenizer::{CONFIG, GENERATION_CONFIG, Listings, SPECIAL_MAP, ids_in};
use crate::store::json::JsonFile;
use crate::surgery::Edits;
use crate::tokens::Tokenizer;

/// The role of a special token.
#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
#[non_exhaustive]
pub enum TokenRole {
    /// The padding token, which fills the shorter sequences of a batch.
    Pad,
    /// The end-of-sequence token, which stops generation.
    Eos,
    /// The beginning-of-sequence token.
    Bos,
    /// The mask token of a masked language model.
    Mask,
    /// The unknown token, which replaces text that the tokenizer cannot encode.
    Unk,
}

impl TokenRole {
    /// The role's name in config fields: for example `pad`, as in `pad_token` and `pad_token_id`.
    pub fn name(self) -> &'static str {
        match self {
            Self::Pad => "pad",
            Self::Eos => "eos",
            Self::Bos => "bos",
            Self::Mask => "mask",
            Self::Unk => "unk",
        }
    }
}

/// A role, and the token that is assigned to it.
pub(super) struct RoleAssignment<'a> {
    pub role: TokenRole,
    pub token: &'a str,
    pub id: u32,
}

impl RoleAssignment<'_> {
    /// The config field that holds the role's id, such as `pad_token_id`.
    fn key(&self) -> String {
        format!("{}_token_id", self.role.name())
    }

    /// Adds the edits for the tokenizer's config, `config.json` and `generation_config.json`.
    pub fn set_in_configs(&self, model: &Model, listings: &Listings, edits: &mut Edits) -> Result<()> {
        let (key, main) = (self.key(), &model.map.main_scope);
        if self.role == TokenRole::Pad
            && let Some(old) = model.padding_before_positions()
        {
            ensure!(
                old == self.id as usize,
                InvalidArgument,
                "cannot change the padding token: this model counts positions from the padding id, {old}, so with the \
                 id {} every position would use the wrong position embedding; keep the current padding token",
                self.id
            );
        }
        if listings.file(CONFIG)?.is_none() && edits.files.iter().all(|(name, _)| name != CONFIG) {
            edits.files.push((CONFIG.into(), "{}\n".into()));
        }
        let mut set = |file: &str, key: &str, value: Value| {
            edits.tokens.settings.push((file.into(), key.split('.').map(String::from).collect(), value));
        };
        for file in [CONFIG, SPECIAL_MAP] {
            set(file, &format!("{}_token", self.role.name()), self.token.into());
        }
        let generation = listings.file(GENERATION_CONFIG)?.as_ref().map(ModelConfig::of).unwrap_or_default();
        let is_for_generation = matches!(self.role, TokenRole::Pad | TokenRole::Eos | TokenRole::Bos);
        for (file, config, main, is_always_set) in [
            (crate::folder::CONFIG, &model.settings, main, true),
            (GENERATION_CONFIG, &generation, &ConfigScope::default(), is_for_generation),
        ] {
            for scope in config.text_scopes(main) {
                let (old, forced) = (config.stated(&scope.key(&key)), scope.key(&format!("forced_{key}")));
                if old.is_some() || (is_always_set && scope == *main) {
                    set(file, &scope.key(&key), self.replacement_for(old));
                }
                if old.is_some() && config.stated(&forced) == old {
                    set(file, &forced, self.replacement_for(old));
                }
            }
        }
        Ok(())
    }

    /// The new value for a config field. If the field is a list of ids, such as those that end generation, the old ids
    /// stay after the new one, because the model was trained to produce them.
    fn replacement_for(&self, old: Option<&Value>) -> Value {
        let Some(Value::Array(old_ids)) = old else { return self.id.into() };
        [self.id.into()].into_iter().chain(old_ids.iter().filter(|id| **id != self.id).cloned()).collect()
    }

    /// The token that had `role` until now. If the tokenizer's class hard-codes it, only the model's config names it.
    fn old_token(&self, role: TokenRole, model: &Model, tokenizer: &Tokenizer) -> Option<String> {
        let key = format!("{}_token_id", role.name());
        let in_config = || Some(*ids_in(&key, model.settings.get(&model.map.main_scope.key(&key))?).first()? as u32);
        let id = tokenizer.special_id(&format!("{}_token", role.name())).or_else(in_config)?;
        tokenizer.added().find(|&(added_id, _)| added_id == id).map(|(_, token)| token.content.clone())
    }

    /// Makes the padding and the post-processor of `tokenizer.json` use the token.
    pub fn set_in_tokenizer(&self, model: &Model, tokenizer: &Tokenizer, file: &mut JsonFile, edits: &mut Edits) {
        if self.role == TokenRole::Pad && file.get::<Value>(&["padding", "pad_id"]).is_some() {
            file.set(&["padding", "pad_id"], &self.id.into());
            file.set(&["padding", "pad_token"], &self.token.into());
        }
        let [bos, eos] = [TokenRole::Bos, TokenRole::Eos].map(|role| self.old_token(role, model, tokenizer));
        let old = match self.role {
            TokenRole::Bos => &bos,
            TokenRole::Eos => &eos,
            _ => return,
        };
        let (Some(old), Some(mut processor)) = (old, file.get::<Value>(&["post_processor"])) else { return };
        if self.replace_in_template(&mut processor, old, bos == eos) {
            file.set(&["post_processor"], &processor);
            // transformers 5 rebuilds this kind of post-processor from `cls_token` and `sep_token`.
            if processor.get(self.processor_key()).is_some() {
                for name in [CONFIG, SPECIAL_MAP] {
                    edits.tokens.settings.push((
                        name.into(),
                        vec![format!("{}_token", self.processor_key())],
                        self.token.into(),
                    ));
                }
            }
        }
    }

    /// The role's key in `BertProcessing` and `RobertaProcessing`, which store a token and its id for each end of a
    /// text.
    fn processor_key(&self) -> &'static str {
        if self.role == TokenRole::Bos { "cls" } else { "sep" }
    }

    /// Replaces the token `old` in a post-processor, and returns whether it was there. If `old` is both the BOS and the
    /// EOS token (`has_both_roles`), it counts as BOS in the first position of a template and as EOS elsewhere.
    fn replace_in_template(&self, processor: &mut Value, old: &str, has_both_roles: bool) -> bool {
        if let Some(Value::Array(steps)) = processor.get_mut("processors") {
            return steps.iter_mut().any(|step| self.replace_in_template(step, old, has_both_roles));
        }
        if let Some(token_and_id) =
            processor.get_mut(self.processor_key()).filter(|token_and_id| token_and_id[0] == old)
        {
            *token_and_id = json!([self.token, self.id]);
            return true;
        }
        let mut is_changed = false;
        for template in ["single", "pair"] {
            let Some(Value::Array(items)) = processor.get_mut(template) else { continue };
            for (position, item) in items.iter_mut().enumerate() {
                let has_role = !has_both_roles || (position == 0) == (self.role == TokenRole::Bos);
                if let Some(name) = item.pointer_mut("/SpecialToken/id").filter(|name| has_role && **name == old) {
                    (*name, is_changed) = (self.token.into(), true);
                }
            }
        }
        if let Some(Value::Object(tokens)) = processor.get_mut("special_tokens").filter(|_| is_changed) {
            tokens.insert(self.token.into(), json!({ "id": self.token, "ids": [self.id], "tokens": [self.token] }));
        }
        is_changed
    }
}
