//! The SSE decoder reads a stream as a model of the HTML standard does, however the stream is
//! split.
//!
//! An input is the size of a chunk, a size limit for one event, and then the stream.

#![no_main]

use libfuzzer_sys::fuzz_target;
use seatgate::util::sse::{self, Decoder, Event, Position};

fuzz_target!(|bytes: &[u8]| {
    let [chunk_size, limit, stream @ ..] = bytes else {
        return;
    };
    let chunk_size = usize::from(*chunk_size) + 1;
    let expected = model(stream);
    assert_eq!(sse::parse(stream), expected);
    assert_eq!(
        decode(stream, chunk_size, usize::MAX),
        (expected.clone(), true)
    );
    check_limit(stream, chunk_size, usize::from(*limit), &expected);
    check_insertion(stream, chunk_size, &expected);
});

/// Checks that a size limit only ends the stream early, and at the same event for any chunk size.
fn check_limit(stream: &[u8], chunk_size: usize, limit: usize, expected: &[Event]) {
    let (events, is_complete) = decode(stream, chunk_size, limit);
    assert!(expected.starts_with(&events));
    assert!(!is_complete || events == expected);
    assert!(is_complete || stream.len() > limit);
    for event in &events {
        // Characters are counted, because an invalid byte grows when it is replaced.
        assert!(event.data.as_deref().unwrap_or_default().chars().count() <= limit);
    }
    assert_eq!(decode(stream, usize::MAX, limit), (events, is_complete));
}

/// Checks that a message which is written where [`Position`] allows it changes no other event.
fn check_insertion(stream: &[u8], chunk_size: usize, expected: &[Event]) {
    let mut position = Position::default();
    for chunk in stream.chunks(chunk_size) {
        position.advance(chunk);
    }
    let text = with_line_feeds(stream);
    let is_between_events = text.bytes().all(|byte| byte == b'\n') || text.ends_with("\n\n");
    assert_eq!(position.is_between_events(), is_between_events);
    if !is_between_events {
        return;
    }
    // The stream's own text serves as a message that has line breaks and looks like fields.
    let message = String::from_utf8_lossy(stream);
    let mut longer = stream.to_vec();
    longer.extend_from_slice(sse::KEEP_ALIVE.as_bytes());
    longer.extend_from_slice(sse::message(&message).as_bytes());
    let mut expected = expected.to_vec();
    expected.push(Event {
        kind: Some("message".to_owned()),
        data: Some(message.replace(['\r', '\n'], " ")),
        ..Event::default()
    });
    assert_eq!(model(&longer), expected);
}

/// Returns the events that a decoder finds, and whether it reached the end within `limit`.
fn decode(stream: &[u8], chunk_size: usize, limit: usize) -> (Vec<Event>, bool) {
    let mut decoder = Decoder::new(limit);
    let mut events = Vec::new();
    for mut chunk in stream.chunks(chunk_size) {
        loop {
            match decoder.next_event(&mut chunk) {
                Ok(Some(event)) => events.push(event),
                Ok(None) => break,
                Err(_) => return (events, false),
            }
        }
    }
    (events, true)
}

/// Reads a whole stream line by line, as the standard describes it.
fn model(stream: &[u8]) -> Vec<Event> {
    let text = with_line_feeds(stream);
    let text = text.strip_prefix('\u{feff}').unwrap_or(&text);
    let mut lines: Vec<&str> = text.split('\n').collect();
    // The text after the last line ending is not a line.
    lines.pop();
    let mut events = Vec::new();
    let mut event = Event::default();
    for line in lines {
        if line.is_empty() {
            let ended = std::mem::take(&mut event);
            if ended != Event::default() {
                events.push(ended);
            }
            continue;
        }
        let (name, value) = line.split_once(':').unwrap_or((line, ""));
        set_field(&mut event, name, value.strip_prefix(' ').unwrap_or(value));
    }
    events
}

fn set_field(event: &mut Event, name: &str, value: &str) {
    match name {
        "data" => {
            event.data = Some(match &event.data {
                Some(earlier) => format!("{earlier}\n{value}"),
                None => value.to_owned(),
            });
        }
        "event" => event.kind = (!value.is_empty()).then(|| value.to_owned()),
        "id" if !value.contains('\0') => event.id = Some(value.to_owned()),
        "retry" if value.bytes().all(|byte| byte.is_ascii_digit()) => {
            event.retry = value.parse().ok().or(event.retry);
        }
        _ => {}
    }
}

/// Decodes `stream`, and turns each of its line endings into a line feed.
fn with_line_feeds(stream: &[u8]) -> String {
    String::from_utf8_lossy(stream)
        .replace("\r\n", "\n")
        .replace('\r', "\n")
}
