use gpugc_collector::Trace;

#[derive(Trace)]
union Either {
    a: u8,
}

#[derive(Trace)]
struct Misspelt(#[trace(skipped)] u8);

#[derive(Trace)]
#[trace(skip)]
struct OnType(u8);

#[derive(Trace)]
enum OnVariant {
    #[trace(skip)]
    A(u8),
}

fn main() {}
