//! The output appears whole or not at all, and destroys nothing.

use std::fs;
use std::os::unix::fs::symlink;
use std::sync::Arc;
use std::sync::atomic::{AtomicUsize, Ordering};

use axtree::Error;
use axtree::checkpoint::resize;

use super::fixture::{Folder, WEIGHTS, gpt2, llama};
use super::{refused, resized, to};

#[test]
fn the_source_is_never_the_output_by_any_link() {
    let (source, links) = (gpt2(), Folder::absent().with("x", ""));
    let (folder, file, link) = (source.path(), source.path().join(WEIGHTS), |name| links.path().join(name));
    symlink(folder, link("soft")).unwrap();
    fs::hard_link(&file, link("hard")).unwrap();
    // As in a hub snapshot, whose files are links.
    fs::create_dir(link("snapshot")).unwrap();
    [WEIGHTS, "config.json"].iter().for_each(|name| symlink(folder.join(name), link("snapshot").join(name)).unwrap());
    let cases = [
        (folder.into(), folder.into()),
        (folder.into(), folder.join("absent/..")),
        (folder.into(), folder.parent().unwrap().into()),
        (folder.into(), folder.join("inside/deeper")),
        (folder.into(), link("soft")),
        (link("soft"), folder.into()),
        (link("snapshot"), folder.into()),
        (file.clone(), link("hard")),
        (file.clone(), folder.into()),
    ];
    for (input, output) in cases {
        let error = resize(&input, &output, &to("position", 4).force()).unwrap_err().to_string();
        assert!(error.contains("the source"), "{output:?}: {error}");
    }
    assert_eq!((source.names(), source.read(WEIGHTS)), (gpt2().names(), gpt2().read(WEIGHTS)));
}

#[test]
fn force_replaces_an_earlier_checkpoint_and_nothing_else() {
    let (source, request, earlier) = (gpt2(), to("position", 4), llama().sharded());
    let earlier = earlier.with("tokenizer.json", "{}").with("1_Pooling/config.json", "{}");
    assert!(resize(&source, &earlier, &request).unwrap_err().to_string().contains("`Resize::force`"));
    resize(&source, &earlier, &request.clone().force()).unwrap();
    assert_eq!((earlier.names(), earlier.neighbours().len()), (source.names(), 1));

    let download = Folder::absent().with("a.safetensors", source.read(WEIGHTS)).with("notes.txt", "mine");
    let others = [
        Folder::absent().with("notes.txt", "mine"),
        download,
        llama().with("photo.png", ""),
        llama().with("train.py", "mine"),
        llama().with("results.json", "{}"),
        llama().with("data/vocab.txt", "mine"),
        llama().with(".git/HEAD", ""),
    ];
    for other in others {
        let before = other.names();
        assert!(
            resize(&source, &other, &request.clone().force()).unwrap_err().to_string().contains("only a checkpoint")
        );
        assert_eq!(other.names(), before);
    }
    let empty = Folder::absent().with("x", "").without("x");
    resize(&source, &empty, &request).unwrap();
    assert_eq!(empty.names(), source.names());
}

#[test]
fn one_file_never_takes_the_place_of_a_folder() {
    let (source, earlier, absent) = (gpt2(), llama(), Folder::absent());
    for output in [earlier.path().to_owned(), absent.path().join("")] {
        let error = resize(source.path().join(WEIGHTS), output, &to("position", 4).force()).unwrap_err();
        assert!(error.to_string().contains("the source is one file"), "{error}");
    }
    assert_eq!((earlier.names(), absent.neighbours().len()), (llama().names(), 0));
}

#[test]
fn an_output_below_a_file_is_refused_by_a_dry_run_too() {
    let other = llama();
    let error = resize(gpt2(), other.path().join("config.json/a/b"), &to("position", 4).dry_run()).unwrap_err();
    assert!(error.to_string().ends_with("config.json is not a folder"), "{error}");
}

#[test]
fn stopping_at_any_point_leaves_what_was_there() {
    let source = gpt2();
    for share in [0, 1, 2] {
        let request = to("position", 4).on_progress(move |done, total| match 2 * done >= share * total {
            true => Err(Error::other("enough")),
            false => Ok(()),
        });
        refused(&source, &request, &["enough"]);
        let earlier = llama();
        resize(&source, &earlier, &request.force()).unwrap_err();
        assert_eq!((earlier.tensors(), earlier.neighbours().len()), (llama().tensors(), 1));
    }
}

#[test]
fn a_dry_run_gives_the_same_report_and_writes_nothing() {
    let (output, planned) = resized(&gpt2(), &to("layer", 3).dry_run());
    assert_eq!(output.neighbours(), [""; 0]);
    let (output, done) = resized(&gpt2(), &to("layer", 3));
    assert_eq!(planned.to_string(), done.to_string());
    assert_eq!(planned.bytes, output.names().iter().map(|name| output.read(name).len() as u64).sum::<u64>());
}

#[test]
fn links_in_the_source_become_files() {
    let (blobs, source) = (gpt2(), gpt2().without("config.json"));
    symlink(blobs.path().join("config.json"), source.path().join("config.json")).unwrap();
    symlink(source.path(), source.path().join("circle")).unwrap();
    let (output, report) = resized(&source, &to("position", 4));
    assert!(!output.path().join("config.json").is_symlink());
    assert_eq!((blobs.read("config.json"), report.left_out), (gpt2().read("config.json"), vec!["circle".into()]));
}

#[test]
fn a_failed_write_removes_the_folders_that_it_made_and_no_others() {
    let root = Folder::absent().with("empty/x", "").without("empty/x");
    let request = to("position", 4).on_progress(|done, _| if done > 0 { Err(Error::other("enough")) } else { Ok(()) });
    resize(gpt2(), root.path().join("empty/a/b/out"), &request).unwrap_err();
    // No file system takes this name, so each of these fails after it has made a folder.
    let long = "n".repeat(300);
    for path in [format!("empty/a/b/{long}"), format!("empty/a/{long}/b")] {
        axtree::checkpoint::save(&axtree::NamedArray::scalar(1.0f32), root.path().join(path)).unwrap_err();
    }
    assert_eq!(fs::read_dir(root.path().join("empty")).unwrap().count(), 0);
}

#[test]
fn a_run_can_be_stopped_at_each_side_file_and_at_each_folder_that_it_syncs() {
    const FOLDERS: usize = 50;
    let source = (0..FOLDERS).fold(gpt2(), |source, number| source.with(&format!("{number}/empty"), ""));
    let calls = Arc::new([0, 0].map(AtomicUsize::new));
    let counted = calls.clone();
    let count = move |done, total| Ok(_ = counted[usize::from(done == total)].fetch_add(1, Ordering::Relaxed));
    resized(&source, &to("position", 4).on_progress(count));
    assert!(calls.iter().all(|calls| calls.load(Ordering::Relaxed) >= FOLDERS), "{calls:?}");
}

#[test]
fn thousands_of_side_files_are_all_copied() {
    let name = |number: usize| format!("data/{}/{number}.txt", number % 10);
    let source = (0..2000).fold(gpt2(), |source, number| source.with(&name(number), name(number)));
    let (output, _) = resized(&source, &to("position", 4));
    assert!((0..2000).all(|number| output.read(&name(number)) == name(number).as_bytes()));
}
