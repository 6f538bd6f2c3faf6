//! Every instruction set that this processor has, against the formulas in f64.

use super::backward::backward_with;
use super::forward::forward_with;
use super::*;
use crate::simd::InstructionSet;

/// The attended values, and the cotangents of the queries, the keys and the values.
fn by_formula(attention: &Attention, cotangent: &[f32]) -> [Vec<f64>; 4] {
    let Attention { rows, keys, features, query, key, value, .. } = *attention;
    let mut results = [query, query, key, value].map(|like| vec![0.0; like.len()]);
    let dot = |a: &[f32], i: usize, b: &[f32], j: usize| -> f64 {
        (0..features).map(|f| f64::from(a[i * features + f]) * f64::from(b[j * features + f])).sum()
    };
    let scale = f64::from(attention.scale);
    for row in 0..query.len() / features {
        let is_seen = |&k: &usize| {
            let is_unmasked = attention.masks.get(attention.mask_of_row[row] as usize * keys + k) != Some(&0);
            (attention.first[row]..attention.end[row]).contains(&(k as i32)) && is_unmasked
        };
        let seen: Vec<usize> = (0..keys).filter(is_seen).map(|k| row / rows * keys + k).collect();
        let total: f64 = seen.iter().map(|&k| (scale * dot(query, row, key, k)).exp()).sum();
        let weight = |k| (scale * dot(query, row, key, k)).exp() / total;
        let mean: f64 = seen.iter().map(|&k| weight(k) * dot(cotangent, row, value, k)).sum();
        for k in seen.iter().copied() {
            let (weight, slope) = (weight(k), scale * weight(k) * (dot(cotangent, row, value, k) - mean));
            for (of_row, of_key) in (0..features).map(|f| (row * features + f, k * features + f)) {
                results[0][of_row] += weight * f64::from(value[of_key]);
                results[1][of_row] += slope * f64::from(key[of_key]);
                results[2][of_key] += slope * f64::from(query[of_row]);
                results[3][of_key] += weight * f64::from(cotangent[of_row]);
            }
        }
    }
    results
}

#[test]
fn every_instruction_set_gives_the_formulas_results() {
    let numbers =
        |count: usize, seed: f32| (0..count).map(|i| ((i as f32).powf(1.1) * seed).sin()).collect::<Vec<f32>>();
    for (heads, rows, keys, features, is_masked) in
        [(1, 150, 203, 112, false), (9, 7, 101, 16, true), (2, 65, 149, 64, true)]
    {
        let [query, cotangent] = [0.7, 1.7].map(|seed| numbers(heads * rows * features, seed));
        let [key, value] = [2.7, 3.7].map(|seed| numbers(heads * keys * features, seed));
        // Windows that reach past both ends, and some that are empty. One stretch of keys is masked for all.
        let first: Vec<i32> = (0..heads * rows).map(|row| (row % rows) as i32 - 20).collect();
        let end: Vec<i32> =
            (0..heads * rows).map(|row| if row % 11 == 3 { 0 } else { (row % rows) as i32 + 110 }).collect();
        let flag = |index: usize| u8::from(!index.is_multiple_of(5) && !(40..100).contains(&(index % keys)));
        let masks: Vec<u8> = (0..if is_masked { 3 * keys } else { 0 }).map(flag).collect();
        let mask_of_row: Vec<i32> = (0..heads * rows).map(|row| row as i32 % 3).collect();
        let (query, key, value, first, end, masks, mask_of_row) =
            (&*query, &*key, &*value, &*first, &*end, &*masks, &*mask_of_row);
        let attention =
            Attention { rows, keys, features, scale: 0.9, query, key, value, first, end, masks, mask_of_row };
        let expected = by_formula(&attention, &cotangent);
        for set in InstructionSet::available() {
            let mut results = [query, query, key, value].map(|like| vec![f32::NAN; like.len()]);
            let ([out, query, key, value], mut log_sums) = (&mut results, vec![f32::NAN; heads * rows]);
            forward_with(set, &attention, out, &mut log_sums);
            backward_with(
                set,
                &attention,
                &Saved { out, log_sums: &log_sums, cotangent: &cotangent },
                Gradients { query, key, value },
            );
            for (&found, expected) in results.iter().flatten().zip(expected.iter().flatten()) {
                assert!(
                    (f64::from(found) - expected).abs() < 5e-5 * (1.0 + expected.abs()),
                    "{set:?}: {found} for {expected}"
                );
            }
        }
    }
}
