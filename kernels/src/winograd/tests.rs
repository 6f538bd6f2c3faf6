use super::*;

/// Small whole numbers, whose sums are exact in any order, also in quarters.
fn numbers(count: usize, seed: usize) -> Vec<f32> {
    (0..count).map(|index| ((index + seed) * 7919 % 1009 % 7) as f32 - 3.0).collect()
}

fn slides([height, width]: [usize; 2], before: isize, after: isize) -> [Slide; 3] {
    let slide = |size: usize| {
        let windows = size.strict_add_signed(before + after - 2);
        Slide { size, windows, taps: 3, before, ..Slide::NONE }
    };
    [Slide::NONE, slide(height), slide(width)]
}

/// Each term of the convolution: the output's pixel, the input's pixel, and the tap.
fn terms([_, y, x]: [Slide; 3], batch: usize) -> impl Iterator<Item = (usize, usize, usize)> {
    (0..batch * y.windows * x.windows * 9).filter_map(move |index| {
        let (pixel, tap) = (index / 9, index % 9);
        let (image, row, column) = (pixel / x.windows / y.windows, pixel / x.windows % y.windows, pixel % x.windows);
        let row = (row + tap / 3).checked_add_signed(-y.before).filter(|&row| row < y.size)?;
        let column = (column + tap % 3).checked_add_signed(-x.before).filter(|&column| column < x.size)?;
        Some((pixel, (image * y.size + row) * x.size + column, tap))
    })
}

#[test]
fn outputs_and_weight_gradients_are_the_plain_sums() {
    // Odd and even sizes, every kind of padding, several rounds, and a row of tiles that is longer than a round.
    for (batch, size, before, after, inputs, outputs) in [
        (3, [7, 7], 1, 1, 48, 32),
        (2, [14, 11], 0, 0, 32, 80),
        (5, [20, 19], 2, 2, 32, 32),
        (1, [3, 801], 1, 1, 32, 48),
        (2, [13, 12], -1, 3, 32, 32),
    ] {
        let slides = slides(size, before, after);
        let winograd = Winograd::new(slides, batch, inputs, outputs).unwrap();
        let (images, weights) = (numbers(batch * size[0] * size[1] * inputs, 0), numbers(9 * inputs * outputs, 5));
        let cotangent = numbers(batch * slides[1].windows * slides[2].windows * outputs, 9);
        let mut scratch = vec![f32::NAN; winograd.scratch_len()];
        let channel_pairs = || (0..inputs * outputs).map(|index| (index / outputs, index % outputs));

        for (is_flipped, has_inputs_last) in [(false, false), (true, true)] {
            let mut expected = vec![0.0; cotangent.len()];
            for (to, from, tap) in terms(slides, batch) {
                let matrix = &weights[if is_flipped { 8 - tap } else { tap } * inputs * outputs..];
                for (input, output) in channel_pairs() {
                    let entry = if has_inputs_last { output * inputs + input } else { input * outputs + output };
                    expected[to * outputs + output] += images[from * inputs + input] * matrix[entry];
                }
            }
            let patches = Patches { images: &images, slides, channels: inputs, is_flipped };
            let mut out = vec![f32::NAN; expected.len()];
            assert!(winograd.convolve(&patches, &weights, has_inputs_last, &mut out, &mut scratch));
            assert!(out == expected, "{size:?}, flipped: {is_flipped}");
        }

        let mut expected = vec![0.0; weights.len()];
        for (to, from, tap) in terms(slides, batch) {
            for (input, output) in channel_pairs() {
                let term = images[from * inputs + input] * cotangent[to * outputs + output];
                expected[(tap * inputs + input) * outputs + output] += term;
            }
        }
        let mut out = vec![f32::NAN; expected.len()];
        assert!(winograd.weight_gradient(&images, &cotangent, &mut out, &mut scratch));
        assert!(out == expected, "the weight gradient for {size:?}");
    }
}

#[test]
fn a_result_that_is_not_finite_is_reported() {
    let slides = slides([14, 14], 1, 1);
    let winograd = Winograd::new(slides, 1, 32, 32).unwrap();
    let (mut images, ones) = (vec![1.0; 14 * 14 * 32], vec![1.0; 9 * 32 * 32]);
    images[3000] = f32::INFINITY;
    let (mut out, mut scratch) = (ones.clone(), vec![0.0; winograd.scratch_len()]);
    let patches = Patches { images: &images, slides, channels: 32, is_flipped: false };
    assert!(!winograd.convolve(&patches, &ones, false, &mut out[..images.len()], &mut scratch));
    assert!(!winograd.weight_gradient(&images, &ones[..images.len()], &mut out, &mut scratch));
}
