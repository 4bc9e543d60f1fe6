//! Fuzzes every decoder of our wire protocols, and the decoder of start bundles.

#![no_main]

mod limit;

use bytes::Bytes;
use flint_proto::bundle::StartBundle;
use flint_proto::frame::{Frame, Hello, read_frame};
use flint_proto::{kept, page, push};
use futures_util::FutureExt;

fn decode(frame: Frame) {
    Hello::decode(page::PROTOCOL, frame.clone()).ok();
    Hello::decode(push::PROTOCOL, frame.clone()).ok();
    page::Request::decode(frame.clone()).ok();
    push::Push::decode(frame.clone()).ok();
    kept::Message::decode(frame.body.clone()).ok();
    push::PushProgress::decode(frame).ok();
}

libfuzzer_sys::fuzz_target!(|input: &[u8]| {
    let [mode, rest @ ..] = input else { return };
    match (mode % 4, rest) {
        (0, [tag, body @ ..]) => decode(Frame { tag: *tag, body: Bytes::copy_from_slice(body) }),
        (1, mut stream) => {
            while let Some(Ok(Some(frame))) =
                read_frame(&mut stream, push::FRAME_BYTES_MAX).now_or_never()
            {
                decode(frame);
            }
        }
        (2, _) => drop(StartBundle::decode(&[b"FLSB\x01\0\0\0", rest].concat())),
        _ => flint_safekeeper::decode_as_every_message(rest),
    }
});
