use std::ops::Range;

use axtree::tokens::{Trigger, TriggerOptions};
use serde_json::json;

use super::*;

fn render_with(tokenizer: &Tokenizer, text: &str) -> Result<String> {
    Ok(Trigger::new(tokenizer, "<pet>", TriggerOptions::new())?.bind(text)?.rendered().text().to_owned())
}

fn render(template: &str, text: &str) -> Result<String> {
    render_with(&load("bpe").with_chat_template(template), text)
}

#[test]
fn a_template_sees_the_special_tokens_and_they_are_not_added_twice() -> Result<()> {
    let prompt = Trigger::new(&load("bpe"), "<pet>", TriggerOptions::new())?.bind("<pet>")?;
    assert_eq!(prompt.rendered().text(), "<s><turn><pet></s>");
    assert_eq!(prompt.token_spans(), [Range { start: 2, end: 6 }]);
    Ok(())
}

#[test]
fn the_template_comes_from_its_own_file_then_the_config_then_the_processors_file() -> Result<()> {
    let folder = copy("bpe");
    let source = |name| format!("{name} {{{{ messages[0].content }}}}");
    let rendered = || render_with(&Tokenizer::load(&folder)?, "<pet>");
    edit_json(&folder, "tokenizer_config.json", |config| config["chat_template"] = Value::Null);
    std::fs::write(folder.path().join("chat_template.json"), json!({ "chat_template": source("json") }).to_string())
        .unwrap();
    assert_eq!(rendered()?, "json <pet>");

    let named = json!([{ "name": "tool_use", "template": source("tools") }, { "name": "default", "template": source("config") }]);
    edit_json(&folder, "tokenizer_config.json", |config| config["chat_template"] = named);
    assert_eq!(rendered()?, "config <pet>");

    std::fs::write(folder.path().join("chat_template.jinja"), format!("\u{feff}\r\n{}\r\n", source("jinja"))).unwrap();
    assert_eq!(rendered()?, "\njinja <pet>");
    Ok(())
}

#[test]
fn content_is_given_as_parts_to_a_template_that_wants_them() -> Result<()> {
    let looping =
        "{% for part in messages[0].content %}{% if part.type == 'text' %}[{{ part.text }}]{% endif %}{% endfor %}";
    assert_eq!(render(looping, "a <pet>")?, "[a <pet>]");
    let strict = "{% if messages[0].content is string %}{{ raise_exception('parts only') }}{% endif %}{{ messages[0].content[0].text }}";
    assert_eq!(render(strict, "a <pet>")?, "a <pet>");
    Ok(())
}

#[test]
fn the_text_is_never_evaluated_as_a_template() -> Result<()> {
    let text = "{{ 7 * 7 }} {% if %} {# <pet> #} {{ raise_exception('no') }} & \"";
    assert_eq!(render("{{ messages[0].content }}", text)?, text);
    Ok(())
}

#[test]
fn a_template_that_adds_drops_or_changes_an_occurrence_is_a_conflict() {
    for template in [
        "<pet> {{ messages[0].content }}",
        "{{ messages[0].content }} {{ messages[0].content }}",
        "{{ messages[0].content[:3] }}",
        "{{ messages[0].content | upper }}",
        "<pet> {{ messages[0].content | upper }}",
        "nothing",
    ] {
        assert_fails(render(template, "a <pet>"), ErrorKind::TriggerConflict, "chat template");
    }
}

#[test]
fn templates_have_what_transformers_gives_them() -> Result<()> {
    let blocks = "  {% if add_generation_prompt %}\n{%- generation -%}{{ messages[0].content.strip() }}{% endgeneration %}\n  {% endif %}\n";
    assert_eq!(render(blocks, " <pet> ")?, "<pet>");
    assert_eq!(render("{{ messages | tojson }}", "é <pet>")?, r#"[{"role": "user", "content": "é <pet>"}]"#);
    let escaped = "{{ [messages[0].content] | tojson(indent=1, ensure_ascii=true) }}";
    assert_eq!(render(escaped, "é🎨<pet>")?, "[\n \"\\u00e9\\ud83c\\udfa8<pet>\"\n]");
    let others = "{{ strftime_now('%Y') | int > 2000 and tools is not iterable and messages[0].content }}";
    assert_eq!(render(others, "<pet>")?, "<pet>");
    Ok(())
}

#[test]
fn a_failing_template_says_why() {
    assert_fails(
        render("{{ raise_exception('needs a system message') }}", "<pet>"),
        ErrorKind::Tokenizer,
        "needs a system",
    );
    assert_fails(render("{% for %}", "<pet>"), ErrorKind::Tokenizer, "syntax error");
}

#[cfg(feature = "hub")]
#[test]
#[ignore = "downloads SmolVLM's tokenizer"]
fn a_vision_models_template_and_ids_are_those_of_transformers() -> Result<()> {
    let without_weights = axtree::hub::FetchOptions::new().without_weights();
    let folder = axtree::hub::fetch_with("HuggingFaceTB/SmolVLM-256M-Instruct", &without_weights)?;
    let prompt =
        Trigger::new(&Tokenizer::load(folder)?, "<zqv>", TriggerOptions::new().slots(1))?.bind("a photo of <zqv>")?;
    // From `apply_chat_template` and `encode` in transformers 5.27.
    assert_eq!(prompt.rendered().text(), "<|im_start|>User: a photo of <zqv><end_of_utterance>\nAssistant:");
    assert_eq!(prompt.ids(), [1, 11126, 42, 253, 8003, 282, 216, 49280, 49279, 198, 9519, 9531, 42]);
    Ok(())
}
