use gpugc::{Array, ReadGuard, Staging, Stream};

fn a_slice_outlives_its_guard(array: &Array<u8>, stream: &Stream) -> u8 {
    let guard = array.read(stream).unwrap();
    let slice = guard.host().unwrap();
    drop(guard);
    slice[0]
}

fn a_cuda_view_outlives_its_guard(array: &Array<u8>, stream: &Stream) {
    let mut guard = array.write(stream).unwrap();
    let view = guard.cuda().unwrap();
    drop(guard);
    drop(view);
}

fn a_guard_outlives_its_stream(array: &Array<u8>, stream: Stream) -> ReadGuard<'static, u8> {
    array.read(&stream).unwrap()
}

fn two_slices_write(array: &Array<u8>, stream: &Stream) {
    let mut guard = array.write(stream).unwrap();
    let (first, second) = (guard.host().unwrap(), guard.host().unwrap());
    first[0] = second[0];
}

fn a_read_guard_writes(array: &Array<u8>, stream: &Stream) {
    array.read(stream).unwrap().host().unwrap()[0] = 1;
}

fn a_buffer_is_read_during_its_download(array: &Array<u8>, buffer: &mut Staging<u8>, stream: &Stream) -> u8 {
    let slice = buffer.host().unwrap();
    array.download(buffer, stream).unwrap();
    slice[0]
}

fn main() {}
