//! Meshes that span hosts, and arrays sharded over them. This works with any number of hosts, if all have the same
//! number of devices.

use axtree::devices::{
    Device, Mesh, Sharding, barrier, bytes_per_device, gather, host_count, host_rank, shard, shard_parts, to_device,
};
use axtree::prelude::*;

use crate::{assert_fails, counting, on_line};

fn values(array: &NamedArray) -> Result<Vec<f32>> {
    gather(array)?.to_vec()
}

/// A mesh with the hosts along `data`, and each host's devices along `model`.
fn by_host() -> Result<Mesh> {
    Mesh::new([("data", host_count()), ("model", Device::all()?.len())])
}

fn the_last_axis_of_a_mesh_stays_inside_a_host() -> Result<()> {
    let (own, all) = (Device::all()?, Device::of_all_hosts()?);
    for (rank, row) in by_host()?.devices().chunks(own.len()).enumerate() {
        assert!(row.iter().enumerate().all(|(index, device)| (device.host(), device.index()) == (rank, index)));
        assert_eq!(row == own, rank == host_rank());
    }
    let firsts = Mesh::new([("data", host_count())])?.devices();
    assert!(firsts.iter().enumerate().all(|(rank, device)| (device.host(), device.index()) == (rank, 0)));
    assert_fails(Mesh::new([("data", host_count() + 1)]), &["cannot come equally", "Mesh::with_devices"]);

    let foreign = *all.iter().find(|device| device.host() != host_rank()).expect("another host");
    assert_fails(Mesh::with_devices([("data", 1)], &[foreign]), &["no device of host"]);
    assert_fails(
        to_device(&counting(0, [("i", 2)])?, foreign),
        &[&format!("of host {} is not a local device", foreign.host())],
    );
    Ok(())
}

fn an_array_holds_only_this_hosts_shards() -> Result<()> {
    let (own, rows) = (Device::all()?, 2 * Device::of_all_hosts()?.len());
    let whole = counting(0, [("row", rows), ("column", 32)])?;
    let x = shard(&whole, &on_line(&[("row", "data")])?)?;
    assert_eq!(Vec::from_iter(bytes_per_device(&x)?), Vec::from_iter(own.iter().map(|&device| (device, 2 * 32 * 4))));
    assert_fails(x.to_vec::<f32>(), &["sharded across several hosts", "`devices::gather`"]);
    assert_fails(to_device(&x, own[0]), &["`devices::gather`"]);
    assert_eq!(gather(&x)?.devices(), own[..1]);
    assert_eq!(values(&x)?, whole.to_vec::<f32>()?);
    assert_eq!(x.sum(..)?.item::<f32>()?, (rows * 32 * (rows * 32 - 1) / 2) as f32);
    // An array that is sharded only within each host is fully addressable on every host.
    let inside = shard(&whole, &Sharding::new(&by_host()?, [("column", "model")])?)?;
    assert_eq!(inside.to_vec::<f32>()?, whole.to_vec::<f32>()?);
    Ok(())
}

fn each_host_feeds_its_part() -> Result<()> {
    let (rank, hosts, own) = (host_rank(), host_count(), Device::all()?.len());
    let sharding = Sharding::new(&by_host()?, [("row", "data"), ("column", "model")])?;
    assert_eq!([sharding.host_part("row")?, sharding.host_part("column")?], [(rank, hosts), (0, 1)]);
    let fed = shard_parts(&counting(rank * 6 * own, [("row", 3), ("column", 2 * own)])?, &sharding)?;
    assert_eq!(fed.axes(), [Axis::new("row", 3 * hosts), Axis::new("column", 2 * own)]);
    assert_eq!(values(&fed)?, counting(0, [("all", fed.size())])?.to_vec::<f32>()?);

    // Here a host's shards are not adjacent, because `model` is the major axis of the partitioning.
    let dealt = Sharding::new(&by_host()?, [("row", "model"), ("row", "data")])?;
    let fed = shard_parts(&counting(100 * rank, [("row", own)])?, &dealt)?;
    assert_eq!(values(&fed)?, Vec::from_iter((0..own * hosts).map(|row| (100 * (row % hosts) + row / hosts) as f32)));
    if own > 1 {
        assert_fails(shard_parts(&counting(0, [("row", own + 1)])?, &dealt), &["this host's part", "pad it"]);
    }
    if hosts == 4 {
        let pairs = Sharding::new(&Mesh::new([("data", 2), ("model", 2 * own)])?, [("row", "data")])?;
        assert_eq!(pairs.host_part("row")?, (rank / 2, 2));
        assert_eq!(
            values(&shard_parts(&counting(rank / 2 * 3, [("row", 3)])?, &pairs)?)?,
            [0.0, 1.0, 2.0, 3.0, 4.0, 5.0]
        );
    }
    Ok(())
}

/// No host holds an entire array here, so resharding cannot have gone through host memory.
fn resharding_stays_on_the_devices() -> Result<()> {
    let mut all = Device::of_all_hosts()?;
    let whole = counting(0, [("row", all.len()), ("column", 2 * all.len())])?;
    all.reverse();
    let shardings = [
        on_line(&[("column", "data")])?,
        Sharding::new(&by_host()?, [("row", "model"), ("column", "data")])?,
        Sharding::new(&Mesh::with_devices([("back", all.len())], &all)?, [("row", "back")])?,
        Sharding::new(&Mesh::new([("firsts", host_count())])?, [("column", "firsts")])?,
        on_line(&[("row", "data")])?,
    ];
    let mut x = shard(&whole, &on_line(&[("row", "data")])?)?;
    for sharding in shardings {
        x = shard(&x, &sharding)?;
        assert_eq!(
            (x.devices(), x.shard_axes()?),
            (sharding.mesh().devices(), shard(&whole, &sharding)?.shard_axes()?)
        );
        assert_eq!(values(&x)?, whole.to_vec::<f32>()?, "{sharding:?}");
    }
    Ok(())
}

fn weights_that_are_drawn_in_shards_are_those_of_one_device() -> Result<()> {
    let (sharding, rows) = (on_line(&[("row", "data")])?, Device::of_all_hosts()?.len());
    let draw = |key: &Key| random::normal(key, [("row", rows), ("column", 3)], DType::F32);
    let spread = jit(|key: &Key| shard(&draw(key)?, &sharding)).call(&Key::new(7))?;
    axtree::assert_close(&gather(&spread)?, &draw(&Key::new(7))?, axtree::Tolerance::new(1e-5, 1e-5));
    Ok(())
}

fn trees_are_resized_and_mapped_where_they_lie() -> Result<()> {
    let count = Device::of_all_hosts()?.len();
    let here = Stacked::new(("layer", 2), counting(0, [("layer", 2), ("vocab", count), ("embed", 3)])?)?;
    let work = |stack: &Stacked<NamedArray>| {
        stacked_map(&resize_axis(stack, "vocab", 2 * count, Fill::mean())?, |layer| layer - layer.max(..))
    };
    let spread = work(&shard(&here, &on_line(&[("vocab", "data")])?)?)?;
    assert_eq!(spread.stacked().shard_axes()?[1], Axis::new("vocab", 2));
    assert_eq!(values(spread.stacked())?, work(&here)?.stacked().to_vec::<f32>()?);
    Ok(())
}

fn a_host_computes_alone_on_its_own_devices() -> Result<()> {
    if host_rank() == 1 {
        let own = Device::all()?;
        let sharding = Sharding::new(&Mesh::with_devices([("own", own.len())], &own)?, [("i", "own")])?;
        assert_eq!(shard(&counting(0, [("i", 8)])?, &sharding)?.square()?.sum("i")?.item::<f32>()?, 140.0);
    }
    barrier("host 1 is done")
}

pub fn check() -> Result<()> {
    the_last_axis_of_a_mesh_stays_inside_a_host()?;
    an_array_holds_only_this_hosts_shards()?;
    each_host_feeds_its_part()?;
    resharding_stays_on_the_devices()?;
    weights_that_are_drawn_in_shards_are_those_of_one_device()?;
    trees_are_resized_and_mapped_where_they_lie()?;
    a_host_computes_alone_on_its_own_devices()
}
