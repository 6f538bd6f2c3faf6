use std::collections::BTreeSet;

use axtree::prelude::*;
use axtree::{ErrorKind, ResizeOptions, Tolerance};

use crate::cases::*;

#[test]
fn resize_axis_gives_haliax_trees() {
    each("resize", "cases", |case| {
        let (input, expected) = (tree(&case["tree"]), tree(&case["result"]));
        let (axis, new_size) = (text(&case["axis"]), size(&case["new_size"]));
        let fill =
            if case["key"].is_null() { Fill::mean() } else { Fill::truncated_normal(&Key::new(seed(&case["key"]))) };
        let sizes: BTreeSet<usize> =
            tree_leaves(&input)?.iter().filter_map(|leaf| Some(leaf.axis(axis).ok()?.size())).collect();
        let actual = resize_axis(&input, axis, new_size, fill.clone());
        let Some(&old_size) = sizes.first() else {
            // Haliax ignores a missing axis; here that is an option.
            assert!(actual.unwrap_err().to_string().contains(&format!("no axis `{axis}`")));
            let ignored = resize_axis(&input, axis, new_size, ResizeOptions::new(fill).ignore_missing())?;
            assert_matches(&ignored, &expected, Tolerance::EXACT);
            return Ok(());
        };
        if sizes.len() > 1 {
            // Haliax resizes each leaf from its own size; here that is an error.
            let error = actual.unwrap_err();
            assert_eq!(error.kind(), ErrorKind::Axis);
            assert!(sizes.iter().take(2).all(|size| error.to_string().contains(&format!("{axis}={size}"))));
            return Ok(());
        }
        let actual = actual?;
        assert_matches(&actual, &expected, tolerance(case));
        let kept = |tree| {
            tree_map(tree, |x| if x.has_axis(axis) { x.slice(axis, ..old_size.min(new_size)) } else { Ok(x.clone()) })
        };
        assert_matches(&kept(&actual)?, &kept(&expected)?, Tolerance::EXACT);
        Ok(())
    });
}
