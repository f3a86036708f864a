//! Text from tokens that arrive one at a time, and may end inside a character.

/// The pieces that it returns join to `String::from_utf8_lossy` of all the bytes.
#[derive(Default)]
pub struct Decoder {
    /// The start of a character that the next token may complete.
    unfinished: Vec<u8>,
}

impl Decoder {
    pub fn push(&mut self, token: &[u8]) -> String {
        self.unfinished.extend_from_slice(token);
        let tail = self.unfinished.utf8_chunks().last().map_or(&[][..], |chunk| chunk.invalid());
        let may_complete = str::from_utf8(tail).is_err_and(|error| error.error_len().is_none());
        let decided = self.unfinished.len() - if may_complete { tail.len() } else { 0 };
        let text = String::from_utf8_lossy(&self.unfinished[..decided]).into_owned();
        self.unfinished.drain(..decided);
        text
    }

    pub fn finish(self) -> String {
        String::from_utf8_lossy(&self.unfinished).into_owned()
    }
}
