//! Other programs write to the source or the output while a run is under way.

use std::fs::{self, File};
use std::os::unix::fs::FileExt;
use std::path::{Path, PathBuf};
use std::sync::{Arc, Barrier, Once};

use axtree::checkpoint::{Layout, LoadOptions, Published, Resize, resize};
use axtree::prelude::*;

use super::fixture::{Folder, WEIGHTS, gpt2, llama};
use super::{refused, to};

/// `request`, with `act` done once as it begins to write or, if `at_end`, just before it commits.
fn during(request: Resize, at_end: bool, act: impl Fn() + Send + Sync + 'static) -> Resize {
    let once = Once::new();
    request.on_progress(move |done, total| {
        if !at_end || done == total {
            once.call_once(&act);
        }
        Ok(())
    })
}

fn writes(path: PathBuf) -> impl Fn() + Send + Sync + 'static {
    move || fs::create_dir_all(path.parent().unwrap()).and_then(|()| fs::write(&path, "mine")).unwrap()
}

/// Changes the last byte in place, so that the file keeps its length and its header.
fn overwrite_last_byte(path: &Path) -> File {
    let file = File::options().write(true).open(path).unwrap();
    file.write_all_at(b"\t", file.metadata().unwrap().len() - 1).unwrap();
    file
}

/// A model whose files are old enough for any file system's clock to tell a later write.
fn aged(model: Folder) -> Folder {
    for name in model.names() {
        File::open(model.path().join(name)).unwrap().set_modified(std::time::UNIX_EPOCH).unwrap();
    }
    model
}

#[test]
fn a_file_that_appears_in_the_output_is_kept_with_or_without_force() {
    let empty = || Folder::absent().with("x", "").without("x");
    let starts: [(fn() -> Folder, bool); 5] =
        [(Folder::absent, false), (Folder::absent, true), (empty, false), (empty, true), (llama, true)];
    for (start, force) in starts {
        // The last two are names that `force` would replace, had they been there like this from the start.
        for name in ["notes.txt", "logs/run.txt", "README.md", "config.json"] {
            let (output, request) = (start(), if force { to("position", 4).force() } else { to("position", 4) });
            let error = resize(gpt2(), &output, &during(request, true, writes(output.path().join(name)))).unwrap_err();
            assert!(error.to_string().contains(&format!("{name} during this run")), "{error}");
            assert_eq!((output.read(name), output.neighbours().len()), (b"mine".into(), 1));
            assert!(output.tensors().is_empty() || output.tensors() == llama().tensors());
        }
    }
}

#[test]
fn what_appears_in_place_of_an_output_file_is_kept() {
    let source = gpt2();
    for (request, is_folder) in [(to("position", 4), false), (to("position", 4).force(), true)] {
        let output = Folder::absent();
        let path = if is_folder { output.path().join("notes.txt") } else { output.path().into() };
        resize(source.path().join(WEIGHTS), &output, &during(request, true, writes(path.clone()))).unwrap_err();
        assert_eq!((fs::read(path).unwrap(), output.neighbours().len()), (b"mine".into(), 1));
    }
}

#[test]
fn of_three_runs_into_one_folder_only_one_succeeds() {
    let source = gpt2();
    for (output, force) in
        [(Folder::absent(), false), (Folder::absent().with("x", "").without("x"), false), (llama(), true)]
    {
        let all_written = Arc::new(Barrier::new(3));
        let run = |positions: usize| {
            let (request, all_written) = (to("position", positions), all_written.clone());
            let request = during(if force { request.force() } else { request }, true, move || _ = all_written.wait());
            resize(&source, &output, &request).ok().map(|_| positions)
        };
        let winners: Vec<usize> = std::thread::scope(|scope| {
            let runs = [4, 5, 6].map(|positions| scope.spawn(move || run(positions)));
            runs.into_iter().filter_map(|run| run.join().unwrap()).collect()
        });
        assert_eq!(winners, [output.tensors()["wpe.weight"].shape[0]]);
        assert_eq!((&output.json("config.json")["n_positions"], output.neighbours().len()), (&winners[0].into(), 1));
    }
}

#[test]
fn a_source_that_changes_during_the_run_is_an_error() {
    let changes: [fn(&Path); 4] = [
        |path| drop(overwrite_last_byte(path)),
        |path| File::options().write(true).open(path).unwrap().set_len(9).unwrap(),
        |path| {
            fs::copy(path, path.with_extension("new"))
                .and_then(|_| fs::rename(path.with_extension("new"), path))
                .unwrap()
        },
        |path| fs::remove_file(path).unwrap(),
    ];
    let names =
        ["model-00001-of-00002.safetensors", "model.safetensors.index.json", "config.json", "1_Pooling/config.json"];
    for change in changes {
        for (name, at_end) in names.into_iter().flat_map(|name| [(name, false), (name, true)]) {
            let source = aged(gpt2().sharded().with("1_Pooling/config.json", "{\"a\": 1234}"));
            let path = source.path().join(name);
            refused(&source, &during(to("position", 4), at_end, move || change(&path)), &[name, "has changed"]);
        }
    }
}

#[test]
fn a_writer_that_puts_the_modification_time_back_is_noticed() {
    let source = aged(gpt2());
    let path = source.path().join(WEIGHTS);
    let status_time =
        |path: &Path| path.metadata().map(|now| std::os::unix::fs::MetadataExt::ctime_nsec(&now)).unwrap();
    let overwrite = move || {
        let before = status_time(&path);
        // Until the file system's clock has moved.
        while status_time(&path) == before {
            overwrite_last_byte(&path).set_modified(std::time::UNIX_EPOCH).unwrap();
        }
    };
    refused(&source, &during(to("position", 4), true, overwrite), &[WEIGHTS, "has changed"]);
}

#[test]
fn a_log_may_grow_and_a_backup_may_link_the_weights() {
    let (source, output) = (gpt2().with("train.log", "step 1\n"), Folder::absent());
    let folder = source.path().to_owned();
    let act = move || {
        fs::write(folder.join("train.log"), "step 1\nstep 2\n").unwrap();
        fs::hard_link(folder.join(WEIGHTS), folder.with_file_name("backup")).unwrap();
    };
    resize(&source, &output, &during(to("position", 4), false, act)).unwrap();
    assert_eq!(output.read("train.log"), b"step 1\n");
}

#[test]
fn an_open_model_survives_a_new_file_of_its_name_but_not_a_write_to_its_own() -> Result<()> {
    let (template, layout) =
        (NamedArray::placeholder([("position", 3), ("embed", 2)], DType::F32)?, Layout::new().rename("", "wpe.weight"));
    let load = |model: &Published| model.load_with(&template, &layout, &LoadOptions::new().ignore_unused());
    let source = aged(gpt2());
    let model = Published::open(&source)?;
    let source = aged(source.without(WEIGHTS).with(WEIGHTS, gpt2().read(WEIGHTS)));
    assert_eq!(load(&model)?.to_vec::<f32>()?, [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]);

    let model = Published::open(&source)?;
    overwrite_last_byte(&source.path().join(WEIGHTS));
    assert!(load(&model).unwrap_err().to_string().contains("model.safetensors has changed"));
    Ok(())
}

#[test]
fn save_replaces_only_a_file() -> Result<()> {
    let folder = Folder::absent().with("x", "");
    let socket = folder.path().join("socket");
    let _listener = std::os::unix::net::UnixListener::bind(&socket).unwrap();
    let error = checkpoint::save(&NamedArray::scalar(1.0f32), &socket).unwrap_err();
    assert!(error.to_string().contains("is not a file"), "{error}");
    assert_eq!((folder.names(), socket.is_file()), (vec!["socket".into(), "x".into()], false));
    Ok(())
}
