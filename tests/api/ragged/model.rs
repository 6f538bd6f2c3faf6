//! Random chains of operations, against nested vectors.

use axtree::Ragged;
use axtree::prelude::*;
use rand::rngs::StdRng;
use rand::{RngExt, SeedableRng};

use super::{Lists, vector};

/// `None` is a missing list.
type Model = Vec<Option<Vec<i32>>>;

fn filled(model: &Model) -> Vec<Vec<i32>> {
    model.iter().map(|list| list.clone().unwrap_or_default()).collect()
}

fn values(rng: &mut StdRng, count: usize) -> Vec<i32> {
    (0..count).map(|_| rng.random_range(-9..10)).collect()
}

/// Every way to build lists. Those from starts and stops overlap and come in any order.
fn build(rng: &mut StdRng) -> Result<(Lists, Vec<Vec<i32>>)> {
    let (count, rows) = (rng.random_range(0..12), rng.random_range(0..=32));
    let content = values(rng, rows);
    let mut bound = || rng.random_range(0..=rows as u32);
    let mut pairs: Vec<[u32; 2]> = (0..count).map(|_| [bound(), bound()]).collect();
    let mut offsets: Vec<u32> = (0..=count).map(|_| bound()).collect();
    offsets.sort();
    pairs.iter_mut().for_each(|pair| *pair = [pair[0], (pair[0] + pair[1] % 9).min(rows as u32)]);
    let rows_of = |pair: &[u32]| content[pair[0] as usize..pair[1] as usize].to_vec();
    let (disjoint, overlapping): (Vec<_>, Vec<_>) =
        (offsets.windows(2).map(rows_of).collect(), pairs.iter().map(|pair| rows_of(pair)).collect());
    Ok(match rng.random_range(0..4) {
        0 => (Ragged::from_vecs(&disjoint)?, disjoint),
        1 => (Ragged::from_offsets(&vector("list", &offsets), &vector("element", &content), "element")?, disjoint),
        2 => {
            let [starts, stops] =
                [0, 1].map(|end| vector("list", &pairs.iter().map(|pair| pair[end]).collect::<Vec<_>>()));
            (Ragged::from_starts_stops(&starts, &stops, &vector("element", &content), "element")?, overlapping)
        }
        _ => {
            let (padded, lengths) =
                (values(rng, 3 * count), (0..count).map(|_| rng.random_range(0..=3u8)).collect::<Vec<_>>());
            let model = padded.chunks(3).zip(&lengths).map(|(row, &length)| row[..length.into()].to_vec()).collect();
            let padded = NamedArray::from_slice(&padded, [("list", count), ("element", 3)])?;
            (Ragged::from_padded(&padded, &vector("list", &lengths), "element")?, model)
        }
    })
}

fn step(rng: &mut StdRng, lists: &Lists, model: &Model) -> Result<(Lists, Model)> {
    Ok(match rng.random_range(0..5) {
        0 => {
            let floor = rng.random_range(-12..12);
            let keep = |list: &Vec<i32>| list.iter().copied().filter(|&x| x > floor).collect();
            (lists.filter(|x| x.gt(floor))?, model.iter().map(|list| list.as_ref().map(keep)).collect())
        }
        1 => {
            let mask: Vec<bool> = model.iter().map(|_| rng.random_bool(0.7)).collect();
            let kept = model.iter().zip(&mask).filter(|(_, keep)| **keep).map(|(list, _)| list.clone());
            (lists.select(&vector("list", &mask))?, kept.collect())
        }
        2 => {
            let index: Vec<i64> =
                (0..rng.random_range(0..12)).map(|_| rng.random_range(-2..model.len() as i64)).collect();
            let taken = index.iter().map(|&index| usize::try_from(index).ok().and_then(|index| model[index].clone()));
            (lists.take_lists(&vector("pick", &index))?, taken.collect())
        }
        3 => {
            let source = filled(model);
            let mut positions = |list: &Vec<i32>| -> Vec<i32> {
                (0..rng.random_range(0..5)).map(|_| rng.random_range(-1..list.len() as i32)).collect()
            };
            let index: Vec<Vec<i32>> = source.iter().map(&mut positions).collect();
            let pick = |(list, index): (&Vec<i32>, &Vec<i32>)| {
                index.iter().map(|&place| usize::try_from(place).ok().map(|place| list[place])).collect()
            };
            let expected: Vec<Vec<Option<i32>>> = source.iter().zip(&index).map(pick).collect();
            let taken = lists.take_elements(&Ragged::from_vecs(&index)?)?;
            assert_eq!(taken.to_options::<i32>()?, expected);
            (
                taken.drop_missing()?,
                expected.into_iter().map(|list| Some(list.into_iter().flatten().collect())).collect(),
            )
        }
        _ => (lists.packed()?, model.clone()),
    })
}

fn check(lists: &Lists, model: &Model) -> Result<()> {
    let vectors = filled(model);
    let each = |f: fn(&Vec<i32>) -> i32| vectors.iter().map(f).collect::<Vec<_>>();
    assert_eq!(lists.to_vecs::<i32>()?, vectors);
    assert_eq!(lists.read::<bool>(&lists.present()?)?, model.iter().map(Option::is_some).collect::<Vec<_>>());
    assert_eq!(lists.read::<i32>(&lists.sizes()?)?, each(|list| list.len() as i32));
    assert_eq!(lists.read::<i32>(&lists.sum()?)?, each(|list| list.iter().sum()));
    assert_eq!(lists.read::<i32>(&lists.min()?)?, each(|list| list.iter().copied().min().unwrap_or(i32::MAX)));
    assert_eq!(lists.read::<i32>(&lists.max()?)?, each(|list| list.iter().copied().max().unwrap_or(i32::MIN)));
    for (mean, list) in lists.read::<f32>(&lists.mean()?)?.into_iter().zip(&vectors) {
        let expected = list.iter().sum::<i32>() as f32 / list.len() as f32;
        assert!(if list.is_empty() { mean.is_nan() } else { (mean - expected).abs() < 1e-5 }, "{mean} for {list:?}");
    }
    let padded = vectors.iter().flat_map(|list| (0..32).map(|place| list.get(place).copied().unwrap_or(0)));
    assert_eq!(lists.read::<i32>(&lists.to_padded(("slot", 32))?.values)?, padded.collect::<Vec<_>>());
    Ok(())
}

#[test]
#[ignore = "slow"]
fn chains_of_operations_agree_with_vectors_and_leave_their_input_alone() -> Result<()> {
    for seed in 0..150 {
        println!("seed {seed}");
        let mut rng = StdRng::seed_from_u64(seed);
        let (mut lists, vectors) = build(&mut rng)?;
        let mut model: Model = vectors.into_iter().map(Some).collect();
        for _ in 0..5 {
            let next = step(&mut rng, &lists, &model)?;
            check(&lists, &model)?;
            (lists, model) = next;
        }
        check(&lists, &model)?;
    }
    Ok(())
}

#[test]
fn many_lists_agree_with_vectors() -> Result<()> {
    let mut rng = StdRng::seed_from_u64(0);
    let sizes: Vec<usize> =
        (0..18_000).map(|list| if list % 3000 == 0 { 5000 } else { rng.random_range(0..9) }).collect();
    let vectors: Vec<Vec<i32>> = sizes.into_iter().map(|size| values(&mut rng, size)).collect();
    let all = Ragged::from_vecs(&vectors)?;
    // From every element, through whole words with none, to none at all.
    for floor in [-10, 8, 9] {
        let expected = vectors.iter().map(|list| list.iter().copied().filter(|&x| x > floor).collect::<Vec<_>>());
        assert!(all.filter(|x| x.gt(floor))?.to_vecs::<i32>()?.into_iter().eq(expected), "above {floor}");
    }
    let lists = all.filter(|x| x.gt(0))?;
    let lists = lists.select(&lists.sizes()?.ne(2)?)?.packed()?;
    let kept = vectors.iter().map(|list| list.iter().copied().filter(|&x| x > 0).collect::<Vec<_>>());
    let expected: Vec<Vec<i32>> = kept.filter(|list| list.len() != 2).collect();
    assert!(lists.to_vecs::<i32>()? == expected);
    assert!(lists.read::<i32>(&lists.sum()?)?.into_iter().eq(expected.iter().map(|list| list.iter().sum::<i32>())));
    Ok(())
}
