//! Updates the config when an adapter brings a task head, such as a classifier.

use serde_json::{Map, Value};

use crate::adapter::Adapter;
use crate::axis_map::model::Model;
use crate::error::{Result, ensure};
use crate::folder::CONFIG;
use crate::folder::config::{ConfigScope, LABEL_NAMES, ModelConfig};
use crate::store::json::JsonFile;
use crate::surgery::amendments::Amendments;

/// peft's task types, each with the suffix of the transformers classes for that task.
const TASKS: [(&str, &str); 3] = [
    ("SEQ_CLS", "ForSequenceClassification"),
    ("TOKEN_CLS", "ForTokenClassification"),
    ("QUESTION_ANS", "ForQuestionAnswering"),
];
const LANGUAGE_MODELS: [&str; 5] = ["CausalLM", "LMHeadModel", "MaskedLM", "ConditionalGeneration", "PreTraining"];
/// The matrices that have a row for each label.
const CLASSIFIERS: [&str; 4] =
    ["classifier.weight", "classifier.out_proj.weight", "score.weight", "classification_head.out_proj.weight"];
const MAX_LABELS: usize = 1 << 19;

pub(super) fn is_task_head(tensor: &str) -> bool {
    ["classifier.", "score.", "classification_head.", "qa_outputs."].iter().any(|start| tensor.starts_with(start))
}

fn base_class(model: &Model) -> Option<&str> {
    model.settings.get("architectures")?.get(0)?.as_str()
}

/// The class of the model that peft wrapped. peft records it only if it was given no `task_type`.
fn wrapped_class(adapter: &Adapter) -> Option<&str> {
    adapter.settings.text("auto_mapping.base_model_class")
}

/// Whether the model that the adapter was trained on has a language-modelling head.
pub(super) fn has_language_head(model: &Model, adapter: &Adapter) -> bool {
    match (adapter.settings.text("task_type"), wrapped_class(adapter).or(base_class(model))) {
        (Some(task), _) => task.ends_with("_LM"),
        (_, class) => class.is_some_and(|class| LANGUAGE_MODELS.iter().any(|ending| class.ends_with(ending))),
    }
}

/// Writes `architectures` and the label tables, if the adapter has saved a task head.
pub(super) fn describe(model: &Model, adapter: &Adapter, amendments: &mut Amendments) -> Result<()> {
    if !adapter.saved.keys().any(|name| is_task_head(name)) {
        return Ok(());
    }
    let task = TASKS.iter().find(|(task, _)| adapter.settings.text("task_type") == Some(task));
    let for_task = task.zip(base_class(model)).map(|((_, ending), class)| {
        let family =
            ["For", "LMHead", "Model"].iter().find_map(|start| class.rfind(start)).map_or(class, |end| &class[..end]);
        format!("{family}{ending}")
    });
    if let Some(class) = wrapped_class(adapter).map(String::from).or(for_task) {
        amendments.set(CONFIG, "architectures", vec![class]);
    }

    let classifier = CLASSIFIERS.iter().find_map(|name| adapter.saved.get(*name)?.in_use());
    let Some(&count) = classifier.and_then(|stored| stored.entry.shape.first()) else { return Ok(()) };
    ensure!(
        count <= MAX_LABELS,
        Checkpoint,
        "the adapter's classifier has {count} labels, but a config can list {MAX_LABELS} at most"
    );
    // The label names are only known if the model's config was saved next to the adapter.
    let beside = adapter.folder().join(CONFIG);
    let beside =
        beside.exists().then(|| JsonFile::read(&beside)).transpose()?.as_ref().map(ModelConfig::of).unwrap_or_default();
    let names = match beside.object(&ConfigScope::default().inner(LABEL_NAMES)).filter(|names| names.len() == count) {
        Some(names) => names.clone(),
        // transformers assumes two labels if the config has no `id2label`.
        None if model.settings.size(LABEL_NAMES).unwrap_or(2) == count => return Ok(()),
        None => {
            let note = format!(
                "the adapter does not name its {count} labels, so they are called `LABEL_0` and so on; put their real \
                 names into `id2label` and `label2id` in {CONFIG}"
            );
            amendments.report.notes.push(note);
            (0..count).map(|id| (id.to_string(), format!("LABEL_{id}").into())).collect()
        }
    };
    let id_of = |(id, name): (&String, &Value)| Some((name.as_str()?.to_owned(), id.parse::<usize>().ok()?.into()));
    let ids: Map<String, Value> = names.iter().filter_map(id_of).collect();
    amendments.set(CONFIG, LABEL_NAMES, names);
    amendments.set(CONFIG, "label2id", ids);
    for key in ["num_labels", "_num_labels"].into_iter().filter(|key| model.settings.stated(key).is_some()) {
        amendments.set(CONFIG, key, count);
    }
    Ok(())
}
