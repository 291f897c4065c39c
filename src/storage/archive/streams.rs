//! A compressed file as real programs write it: any number of streams, with zeros after each.
//!
//! Parallel compressors write many streams, and bsdtar pads its output. No decoder here allows both by itself.

use std::{
    fs::File,
    io::{self, BufRead, BufReader, ErrorKind, Read},
};

use bzip2::bufread::BzDecoder;
use flate2::bufread::GzDecoder;
use ruzstd::decoding::{FrameDecoder, StreamingDecoder, errors::FrameDecoderError};

use super::MAX_WINDOW_BYTES;

type Input = BufReader<File>;

#[derive(Clone, Copy)]
pub enum Compressor {
    Gzip,
    Bzip2,
    Zstd,
}

enum State {
    Between(Input),
    Gzip(Box<GzDecoder<Input>>),
    Bzip2(BzDecoder<Input>),
    Zstd(Box<StreamingDecoder<Input, FrameDecoder>>),
}

pub struct Streams {
    compressor: Compressor,
    /// `None` at the end, and after an error.
    state: Option<State>,
}

impl Streams {
    pub fn new(compressor: Compressor, input: Input) -> Self {
        Self { compressor, state: Some(State::Between(input)) }
    }

    fn after(&self, state: State) -> io::Result<Option<State>> {
        let mut input = match state {
            State::Between(input) => input,
            State::Gzip(ended) => ended.into_inner(),
            State::Bzip2(ended) => ended.into_inner(),
            State::Zstd(ended) => {
                let (input, frame) = ended.into_parts();
                if frame.get_checksum_from_data().is_some_and(|stated| Some(stated) != frame.get_calculated_checksum())
                {
                    return Err(io::Error::other("its checksum is wrong"));
                }
                input
            }
        };
        if !skip_zeros(&mut input)? {
            return Ok(None);
        }
        Ok(Some(match self.compressor {
            Compressor::Gzip => State::Gzip(Box::new(GzDecoder::new(input))),
            Compressor::Bzip2 => State::Bzip2(BzDecoder::new(input)),
            Compressor::Zstd => open_zstd(input)?,
        }))
    }
}

impl Read for Streams {
    fn read(&mut self, buffer: &mut [u8]) -> io::Result<usize> {
        while let Some(mut state) = self.state.take() {
            let count = match &mut state {
                State::Between(_) => 0,
                State::Gzip(stream) => stream.read(buffer)?,
                State::Bzip2(stream) => stream.read(buffer)?,
                State::Zstd(stream) => stream.read(buffer)?,
            };
            if count > 0 || buffer.is_empty() {
                self.state = Some(state);
                return Ok(count);
            }
            self.state = self.after(state)?;
        }
        Ok(0)
    }
}

/// False if nothing else is left.
fn skip_zeros(input: &mut Input) -> io::Result<bool> {
    loop {
        let held = input.fill_buf()?;
        match held.iter().take_while(|&&byte| byte == 0).count() {
            0 => return Ok(!held.is_empty()),
            zeros => input.consume(zeros),
        }
    }
}

fn open_zstd(mut input: Input) -> io::Result<State> {
    // The decoder takes the input with it, and says only in an error that a frame is to be skipped.
    let mut header = [0; 8];
    input.read_exact(&mut header)?;
    if let [0x50..=0x5F, 0x2A, 0x4D, 0x18, length @ ..] = header {
        input.seek_relative(u32::from_le_bytes(length).into())?;
        return Ok(State::Between(input));
    }
    input.seek_relative(-8)?;
    match StreamingDecoder::new_with_max_window_size(input, MAX_WINDOW_BYTES.into()) {
        Ok(frame) => Ok(State::Zstd(Box::new(frame))),
        Err(FrameDecoderError::WindowSizeTooBig { .. }) => Err(ErrorKind::OutOfMemory.into()),
        Err(error) => Err(io::Error::other(error)),
    }
}
