//! Finding a reply's body, and its end, in the bytes of a connection.

use std::io::{self, ErrorKind};

use bytes::{Buf, Bytes};

/// Of the sizes, extensions and trailers between two bytes of data.
const MOST_OVERHEAD: usize = 16 << 10;

pub(super) enum Framing {
    /// How many bytes are left. Every framing ends as `Length(0)`.
    Length(u64),
    Chunked {
        next: Expected,
        /// Of the chunk in hand.
        left: u64,
        overhead: usize,
    },
    UntilClosed,
    /// A chunk was malformed, after data that has been handed on.
    Broken,
}

#[derive(Clone, Copy, PartialEq)]
pub(super) enum Expected {
    FirstDigit,
    Digit,
    Extension,
    SizeLf,
    Data,
    DataCr,
    DataLf,
    TrailerOrEnd,
    Trailer,
    TrailerLf,
    EndLf,
}

impl Framing {
    pub fn chunked() -> Self {
        Self::Chunked {
            next: Expected::FirstDigit,
            left: 0,
            overhead: 0,
        }
    }

    pub fn is_over(&self) -> bool {
        matches!(self, Self::Length(0))
    }

    /// Takes the body's bytes out of `input`, and leaves there whatever follows the body. Trailers are dropped.
    pub fn decode(&mut self, input: &mut Bytes) -> io::Result<Bytes> {
        let (next, left, overhead) = match self {
            Self::Broken => {
                return Err(io::Error::new(
                    ErrorKind::InvalidData,
                    "a chunk of its reply is malformed",
                ));
            }
            Self::UntilClosed => return Ok(std::mem::take(input)),
            Self::Length(left) => return Ok(take(input, left)),
            Self::Chunked {
                next,
                left,
                overhead,
            } => (next, left, overhead),
        };
        // The usual reply has one chunk, which is not copied.
        let mut first = Bytes::new();
        let mut joined = Vec::new();
        while let Some(&byte) = input.first() {
            if *next == Expected::Data {
                let data = take(input, left);
                if first.is_empty() && joined.is_empty() {
                    first = data;
                } else {
                    joined.extend_from_slice(&std::mem::take(&mut first));
                    joined.extend_from_slice(&data);
                }
                (*next, *overhead) = (
                    if *left == 0 {
                        Expected::DataCr
                    } else {
                        Expected::Data
                    },
                    0,
                );
                continue;
            }
            input.advance(1);
            if (*next, byte) == (Expected::EndLf, b'\n') {
                *self = Self::Length(0);
                break;
            }
            *overhead += 1;
            let Some(step) = next
                .after(byte, left)
                .filter(|_| *overhead <= MOST_OVERHEAD)
            else {
                *self = Self::Broken;
                break;
            };
            *next = step;
        }
        Ok(if joined.is_empty() {
            first
        } else {
            joined.into()
        })
    }

    /// The connection has closed.
    pub fn close(&mut self) -> io::Result<()> {
        if !matches!(self, Self::UntilClosed | Self::Length(0)) {
            return Err(io::Error::new(
                ErrorKind::UnexpectedEof,
                "its reply broke off",
            ));
        }
        *self = Self::Length(0);
        Ok(())
    }
}

impl Expected {
    fn after(self, byte: u8, size: &mut u64) -> Option<Self> {
        Some(match (self, byte) {
            (Self::FirstDigit | Self::Digit, _) if byte.is_ascii_hexdigit() => {
                *size = size.checked_mul(16)? + u64::from(char::from(byte).to_digit(16)?);
                Self::Digit
            }
            (Self::Digit | Self::Extension, b'\r') => Self::SizeLf,
            (Self::Extension | Self::TrailerOrEnd | Self::Trailer, b'\n') => return None,
            (Self::Digit, b';' | b' ' | b'\t') | (Self::Extension, _) => Self::Extension,
            (Self::SizeLf, b'\n') if *size > 0 => Self::Data,
            (Self::SizeLf | Self::TrailerLf, b'\n') => Self::TrailerOrEnd,
            (Self::DataCr, b'\r') => Self::DataLf,
            (Self::DataLf, b'\n') => Self::FirstDigit,
            (Self::TrailerOrEnd, b'\r') => Self::EndLf,
            (Self::Trailer, b'\r') => Self::TrailerLf,
            (Self::TrailerOrEnd | Self::Trailer, _) => Self::Trailer,
            _ => return None,
        })
    }
}

fn take(input: &mut Bytes, left: &mut u64) -> Bytes {
    let length = usize::try_from(*left).map_or(input.len(), |left| left.min(input.len()));
    *left -= length as u64;
    input.split_to(length)
}

#[cfg(test)]
mod tests {
    use proptest::collection::vec;
    use proptest::prelude::*;
    use proptest::test_runner::RngSeed;

    use super::*;

    /// The body and what follows it, if it ends.
    fn decode(wire: &[u8], size: usize) -> io::Result<Option<(Vec<u8>, Vec<u8>)>> {
        let mut framing = Framing::chunked();
        let mut body = Vec::new();
        let mut rest = Vec::new();
        for mut part in wire.chunks(size).map(Bytes::copy_from_slice) {
            body.extend(framing.decode(&mut part)?);
            rest.extend(part);
        }
        framing.decode(&mut Bytes::new())?;
        Ok(framing.is_over().then_some((body, rest)))
    }

    proptest! {
        #![proptest_config(ProptestConfig { rng_seed: RngSeed::Fixed(18), failure_persistence: None, ..ProptestConfig::default() })]

        #[test]
        fn chunks_give_their_data_and_their_end_however_they_are_split(
            chunks in vec((vec(any::<u8>(), 1..40), "(;[a-z=\"]{0,5})?"), 0..5),
            trailers in "([a-z]{1,4}: 0\r\n){0,2}",
            size in 1..200_usize,
        ) {
            let framed = chunks.iter().flat_map(|(data, extension)| [format!("{:X}{extension}\r\n", data.len()).as_bytes(), data, b"\r\n"].concat());
            let wire: Vec<u8> = framed.chain(format!("00\r\n{trailers}\r\nnext").into_bytes()).collect();
            let body: Vec<u8> = chunks.into_iter().flat_map(|(data, _)| data).collect();
            prop_assert_eq!(decode(&wire, size).unwrap(), Some((body, b"next".to_vec())));
            prop_assert_eq!(decode(&wire[..wire.len() - 5], size).unwrap(), None);
        }

        #[test]
        fn any_bytes_are_read_alike_however_they_are_split(wire in "([0-3fx; ]|\r\n|\r|\n){0,24}", size in 1..8_usize) {
            prop_assert_eq!(decode(wire.as_bytes(), size).ok(), decode(wire.as_bytes(), 100).ok());
        }
    }

    #[test]
    fn chunks_that_could_be_read_in_two_ways_are_refused() {
        let endless = format!("1;{}", "a".repeat(MOST_OVERHEAD));
        for wire in [
            "1\na",
            "1;a\na",
            "1\r\nab",
            "1\r\na\n",
            "-1\r\n",
            "0x1\r\n",
            "\r\n",
            "10000000000000000\r\n",
            "0\r\n\n",
            &endless,
        ] {
            assert!(decode(wire.as_bytes(), 100).is_err(), "{wire:?}");
        }
    }
}
