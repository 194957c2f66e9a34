//! A runtime's own log of uses.

use std::fs;

use gpugc::Backend;

use crate::support::{MIB, Rig};

cases! { each_launch_has_its_arrays_and_its_time }

fn each_launch_has_its_arrays_and_its_time(backend: Backend) {
    let file = tempfile::NamedTempFile::new().unwrap();
    let rig = Rig::new(backend, |it| it.budget(2 * MIB).log_file(file.path()).log_uses(true));
    let rig = rig.slow(20_000);
    let stream = rig.stream();
    let (a, b) = (rig.filled(64, 1, &stream).unwrap(), rig.filled(64, 2, &stream).unwrap());
    // Guards that are open together are one launch, whether or not one call took them.
    rig.mix(&mut b.write(&stream).unwrap(), &a.read(&stream).unwrap(), &stream).unwrap();
    drop(stream.guards((a.reading(), b.reading())).unwrap());
    drop((a.pin(&stream).unwrap(), a, b));
    stream.synchronize().unwrap();

    let log = fs::read_to_string(file.path()).unwrap();
    let rows = Vec::from_iter(log.lines().skip(1).map(|row| Vec::from_iter(row.split(','))));
    let first = rows[0][3];
    let word = |row: &Vec<&str>| match row[2] {
        "launch" => "launch;".into(),
        action => format!("{action} {},", if row[3] == first { 'a' } else { 'b' }),
    };
    assert_eq!(
        rows.iter().map(word).collect::<Vec<_>>().join(" "),
        "allocate a, overwrite a, launch; allocate b, overwrite b, launch; \
         write b, read a, launch; read a, read b, launch; free a, free b,"
    );
    let launches = rows.iter().filter(|row| row[2] == "launch");
    let times = Vec::from_iter(launches.map(|row| row[4].parse::<u64>().unwrap()));
    // The host takes microseconds to queue a kernel, so such a time can only be the device's.
    let least = if backend == Backend::Cuda { 19_000_000 } else { 1 };
    assert!(times[..3].iter().all(|&time| time >= least), "{times:?}");
    drop(stream);
    rig.finish();
}
