//! Repeats one operation of the fast path on the host back end, for `scripts/count-instructions`.

use std::hint::black_box;

use gpugc::{Array, Backend, Output, Result, Runtime, Stream};

const BYTES: usize = 64 << 10;

type Operation = fn(&Runtime, &Stream, &[Array<u8>; 3], usize) -> Result<()>;

const OPERATIONS: [(&str, Operation); 8] = [
    ("allocate-and-drop", |rt, stream, _, _| rt.alloc::<u8>(BYTES, stream).map(consume)),
    ("nursery-miss", |rt, stream, _, round| {
        rt.alloc::<u8>(BYTES + round % 8192 * 256, stream).map(consume)
    }),
    ("allocate-write-drop", |rt, stream, _, _| {
        rt.alloc::<u8>(BYTES, stream)?.overwrite(stream).map(consume)
    }),
    ("read-guard", |_, stream, [a, ..], _| a.read(stream).map(consume)),
    ("write-guard", |_, stream, [a, ..], _| a.write(stream).map(consume)),
    ("three-guards", |_, stream, [a, b, c], _| {
        stream.guards((a.reading(), b.reading(), c.writing())).map(consume)
    }),
    ("launch-by-hand", |rt, stream, [a, b, _], _| {
        let made = rt.alloc::<u8>(BYTES, stream)?;
        stream.guards((a.reading(), b.reading(), made.overwriting())).map(consume)
    }),
    ("launch-by-recipe", |rt, stream, [a, b, _], _| {
        let (inputs, output) = ((a.reading(), b.reading()), Output::<u8>::new(BYTES));
        rt.compute(inputs, output, stream, |from, to, _| {
            consume((from, to));
            Ok(())
        })
        .map(consume)
    }),
];

fn consume<T>(value: T) {
    black_box(&value);
}

/// With no operation named, it lists them.
fn main() -> Result<()> {
    let arguments: Vec<_> = std::env::args().skip(1).collect();
    let named = OPERATIONS.iter().find(|(name, _)| arguments.first().is_some_and(|it| it == name));
    let (Some((_, operation)), Some(Ok(rounds))) = (named, arguments.get(1).map(|n| n.parse()))
    else {
        OPERATIONS.iter().for_each(|(name, _)| println!("{name}"));
        return Ok(());
    };
    let rt =
        Runtime::builder().environment(false).backend(Backend::Host).budget(1 << 30).build()?;
    let stream = rt.stream()?;
    let new = || rt.zeros::<u8>(BYTES, &stream);
    let arrays = [new()?, new()?, new()?];
    (0..rounds).try_for_each(|round| operation(&rt, &stream, &arrays, round))
}
