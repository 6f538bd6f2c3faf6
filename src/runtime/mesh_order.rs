//! The order of the devices in a mesh.
//!
//! The last axis of a mesh communicates most, so it gets the closest devices: those of one host, if it fits in one. A
//! TPU's chips are linked only to their neighbours in a grid. So on a TPU each mesh axis is given a box of that grid,
//! and traverses it in a ring, which is how collectives pass data along.

use crate::pjrt::DeviceDescription;

/// A size or a position in a TPU's grid, as `[core, x, y, z]`.
type Coordinates = [usize; 4];

/// The device order for a mesh with these axis `sizes`, as indices into `devices`. The mesh uses all of `devices`.
pub(super) fn device_order(sizes: &[usize], devices: &[&DeviceDescription]) -> Vec<usize> {
    along_rings(sizes, devices).unwrap_or_else(|| {
        let mut order: Vec<usize> = (0..devices.len()).collect();
        order.sort_by_key(|&index| devices[index].process);
        order
    })
}

/// The device order for a TPU, or `None` unless the devices fill a box of a TPU's grid.
fn along_rings(sizes: &[usize], devices: &[&DeviceDescription]) -> Option<Vec<usize>> {
    let positions: Vec<Coordinates> = devices.iter().map(|device| device.position).collect::<Option<_>>()?;
    let (corner, slice_size) = bounds(positions.iter());
    if slice_size.iter().product::<usize>() != devices.len() {
        return None;
    }
    let of_one_host = positions.iter().zip(devices).filter(|(_, device)| device.process == devices[0].process);
    let host = bounds(of_one_host.map(|(position, _)| position)).1;

    // Work from the last axis to the first. The axes handled so far form a tile of the grid, and the next axis arranges
    // copies of that tile in a box.
    let (mut tile, mut order) = ([1; 4], vec![corner]);
    for &size in sizes.iter().rev() {
        let remaining: Coordinates = std::array::from_fn(|dim| slice_size[dim] / tile[dim]);
        // In order of importance, a box should stay within a host, use all cores of a chip, allow a closed ring, span
        // whole dimensions, and be compact.
        let cost = |copies: &Coordinates| {
            let leaves_host = (0..4).any(|dim| !host[dim].is_multiple_of(tile[dim] * copies[dim]));
            let partial_dims = (0..4).filter(|&dim| copies[dim] > 1 && copies[dim] < remaining[dim]).count();
            (
                leaves_host,
                remaining[0] / copies[0],
                !ring_closes(copies, &remaining, &slice_size),
                partial_dims,
                copies.iter().sum::<usize>(),
            )
        };
        let copies = boxes(size, &remaining).into_iter().min_by_key(cost)?;
        let tile_at = |step: Coordinates| {
            order.iter().map(move |position| std::array::from_fn(|dim| position[dim] + step[dim] * tile[dim]))
        };
        order = ring(&copies).into_iter().flat_map(tile_at).collect();
        tile = std::array::from_fn(|dim| tile[dim] * copies[dim]);
    }
    let index_at: rustc_hash::FxHashMap<Coordinates, usize> = positions.into_iter().zip(0..).collect();
    order.iter().map(|position| index_at.get(position).copied()).collect()
}

/// The lowest corner and the size of the bounding box of `positions`.
fn bounds<'a>(positions: impl Iterator<Item = &'a Coordinates> + Clone) -> (Coordinates, Coordinates) {
    let along = |dim: usize| positions.clone().map(move |position| position[dim]);
    let corner: Coordinates = std::array::from_fn(|dim| along(dim).min().unwrap_or(0));
    (corner, std::array::from_fn(|dim| along(dim).max().unwrap_or(0) + 1 - corner[dim]))
}

/// All boxes of `size` cells whose sides divide the sides of `outer`. Boxes that are longer in the leading dimensions
/// come first.
fn boxes(size: usize, outer: &Coordinates) -> Vec<Coordinates> {
    let mut candidates = vec![[1; 4]];
    for (dim, &length) in outer.iter().enumerate() {
        let sides = (1..=length).rev().filter(|&side| length.is_multiple_of(side));
        let with_side =
            |sides: Coordinates, side| std::array::from_fn(|index| if index == dim { side } else { sides[index] });
        candidates =
            candidates.into_iter().flat_map(|so_far| sides.clone().map(move |side| with_side(so_far, side))).collect();
    }
    candidates.retain(|sides| sides.iter().product::<usize>() == size);
    candidates
}

/// Whether a path through a box of `copies` can end next to its start.
///
/// A straight line of more than two can do so only if it spans the `remaining` part of a dimension with wraparound
/// links. A pod of 16 by 16 has those, and so has a slice that is made of cubes of 4.
fn ring_closes(copies: &Coordinates, remaining: &Coordinates, slice_size: &Coordinates) -> bool {
    let wraps = |dim: usize| slice_size[dim] >= 16 || slice_size[1..].iter().all(|side| side.is_multiple_of(4));
    match (0..4).filter(|&dim| copies[dim] > 1).collect::<Vec<_>>()[..] {
        [] => true,
        [dim] => copies[dim] == 2 || (copies[dim] == remaining[dim] && wraps(dim)),
        _ => copies.iter().any(|side| side.is_multiple_of(2)),
    }
}

/// A path that visits every cell of a box, moving back and forth between neighbouring cells.
fn snake(sides: &Coordinates) -> Vec<Coordinates> {
    let mut path = vec![[0; 4]];
    for dim in 0..4 {
        let mut layer = std::mem::take(&mut path);
        for _ in 0..sides[dim] {
            path.extend(&layer);
            layer.reverse();
            layer.iter_mut().for_each(|cell| cell[dim] += 1);
        }
    }
    path
}

/// Like [`snake`], but the path ends next to its start whenever that is possible within the box.
fn ring(sides: &Coordinates) -> Vec<Coordinates> {
    let Some(even_dim) = (0..4).rfind(|&dim| sides[dim].is_multiple_of(2)) else { return snake(sides) };
    let row = snake(&std::array::from_fn(|dim| if dim == even_dim { 1 } else { sides[dim] }));
    if row.len() == 1 {
        return snake(sides);
    }
    // The path snakes through an even number of rows, and leaves the first cell of each row for the way back.
    let cell =
        |level: usize, column: usize| std::array::from_fn(|dim| if dim == even_dim { level } else { row[column][dim] });
    let mut path = vec![cell(0, 0)];
    for level in 0..sides[even_dim] {
        let column = |step: usize| if level.is_multiple_of(2) { step } else { row.len() - step };
        path.extend((1..row.len()).map(|step| cell(level, column(step))));
    }
    path.extend((1..sides[even_dim]).rev().map(|level| cell(level, 0)));
    path
}

#[cfg(test)]
mod tests {
    use super::*;

    /// A TPU slice in the order of its ids, with hosts of 2 by 2 chips.
    fn slice([cores, width, height, depth]: Coordinates) -> Vec<DeviceDescription> {
        let describe = |id: usize| {
            let chip = id / cores;
            let [x, y, z] = [chip % width, chip / width % height, chip / width / height];
            let process = x / 2 + width * (y / 2 + height * z);
            DeviceDescription { id: id as i64, kind: String::new(), process, position: Some([id % cores, x, y, z]) }
        };
        (0..cores * width * height * depth).map(describe).collect()
    }

    fn order(sizes: &[usize], devices: &[DeviceDescription]) -> Vec<usize> {
        let order = device_order(sizes, &devices.iter().collect::<Vec<_>>());
        let mut sorted = order.clone();
        sorted.sort_unstable();
        assert!(sorted.into_iter().eq(0..devices.len()), "{order:?}");
        order
    }

    /// The longest hop, in links, around `ring` and back to its start, in a grid that wraps around at `period`.
    fn longest_hop(ring: &[usize], devices: &[DeviceDescription], period: usize) -> usize {
        let hop = |(&from, &to): (&usize, &usize)| {
            let [from, to] = [from, to].map(|index| devices[index].position.unwrap());
            (1..4).map(|dim| from[dim].abs_diff(to[dim])).map(|apart| apart.min(period - apart)).sum::<usize>()
        };
        ring.iter().zip(ring.iter().cycle().skip(1)).map(hop).max().unwrap()
    }

    #[test]
    fn small_slices_have_the_rings_that_jax_gives_them() {
        assert_eq!(order(&[4], &slice([1, 2, 2, 1])), [0, 1, 3, 2]);
        assert_eq!(order(&[8], &slice([1, 4, 2, 1])), [0, 1, 2, 3, 7, 6, 5, 4]);
        assert_eq!(order(&[16], &slice([1, 4, 4, 1])), [0, 1, 2, 3, 7, 6, 5, 9, 10, 11, 15, 14, 13, 12, 8, 4]);
    }

    #[test]
    fn one_axis_goes_round_any_slice_from_neighbour_to_neighbour() {
        for sides in [[1, 2, 4, 1], [1, 8, 16, 1], [1, 16, 16, 1], [1, 4, 4, 8], [2, 2, 2, 1], [2, 2, 2, 3]] {
            let devices = slice(sides);
            assert_eq!(longest_hop(&order(&[devices.len()], &devices), &devices, usize::MAX), 1, "{sides:?}");
        }
    }

    #[test]
    fn a_last_axis_that_fits_in_a_host_stays_there() {
        for (sides, sizes) in [([1, 16, 16, 1], [64, 4]), ([1, 4, 4, 1], [8, 2]), ([2, 4, 4, 4], [16, 8])] {
            let devices = slice(sides);
            for ring in order(&sizes, &devices).chunks(sizes[1]) {
                assert!(ring.iter().all(|&index| devices[index].process == devices[ring[0]].process), "{sides:?}");
                assert_eq!(longest_hop(ring, &devices, usize::MAX), 1);
            }
        }
    }

    #[test]
    fn both_axes_of_a_whole_pod_are_its_own_rings() {
        let devices = slice([1, 16, 16, 1]);
        let order = order(&[16, 16], &devices);
        for line in 0..16 {
            let column: Vec<usize> = order.iter().copied().skip(line).step_by(16).collect();
            assert_eq!([&order[line * 16..][..16], &column].map(|ring| longest_hop(ring, &devices, 16)), [1, 1]);
        }
    }

    #[test]
    fn other_devices_go_host_by_host() {
        let gpu = |process| DeviceDescription { id: 0, kind: String::new(), process, position: None };
        assert_eq!(order(&[2, 2], &[1, 0, 1, 0].map(gpu)), [1, 3, 0, 2]);
        // Three of four chips do not fill a box.
        assert_eq!(order(&[3], &slice([1, 2, 2, 1])[..3]), [0, 1, 2]);
    }
}
