//! An optimizer of several parts is sharded as its parameters are, also after it is resized, saved and loaded.

use axtree::devices::{Sharding, shard};
use axtree::optim::{Adafactor, Adam, Group, Muon, Optimizer, Recipe};
use axtree::prelude::*;
use axtree::{assert_close, tree_leaves_with_paths};

use crate::{CLOSE, assert_share, by, counting};

type Run = ((NamedArray, Stacked<NamedArray>), Optimizer);

fn train(sharding: Option<&Sharding>) -> Result<Run> {
    let blocks = Stacked::new(("layer", 2), counting([("layer", 2), ("embed", 4), ("mlp", 2)]))?;
    let params = tree_map(&(counting([("vocab", 4), ("embed", 4)]), blocks), NamedArray::sin)?;
    let params = sharding.iter().try_fold(params, |params, sharding| shard(&params, sharding))?;
    let recipe = Recipe::new(Adam::new(0.1))
        .group(Group::new("table", Adafactor::new(0.1).min_size_to_factor(2)).only(|path, _| path.starts_with("0")))
        .group(Group::new("first", Muon::new(0.1)).layers("layer", ..1));
    let optimizer = recipe.accumulate(2).average(0.5).skip_non_finite().init(&params)?;
    let step = jit(|(params, optimizer): &mut Run| optimizer.update(params, &tree_map(&*params, NamedArray::cos)?));

    let (mut run, folder) = ((params, optimizer), tempfile::tempdir().unwrap());
    (0..2).try_for_each(|_| step.call(&mut run))?;
    let mut grown = resize_axis(&run, "vocab", 8, Fill::constant(0.5))?;
    step.call(&mut grown)?;
    checkpoint::save(&grown, folder.path().join("run"))?;
    let mut run = checkpoint::load(&run, folder.path().join("run"))?;
    step.call(&mut run).map(|()| run)
}

#[test]
#[ignore = "slow"]
fn a_sharded_recipe_takes_the_steps_that_it_takes_on_one_device() -> Result<()> {
    let run = train(Some(&by(&[("vocab", "data"), ("embed", "model")])))?;
    assert_close(&run, &train(None)?, CLOSE);
    let leaves = tree_leaves_with_paths(&run.1)?;
    let leaf = |name: &str| leaves.iter().find(|(path, _)| path.to_string() == name).unwrap().1;
    assert_share(leaf("moments.0.0"), [("vocab", 2)]);
    assert_share(leaf("accumulated.sum.0"), [("vocab", 2), ("embed", 2)]);
    assert_share(leaf("average.1"), [("layer", 2), ("embed", 2), ("mlp", 2)]);
    Ok(())
}
