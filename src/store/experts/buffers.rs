//! The memory that experts are read into.
//!
//! Each piece has a block of its own. A straggler can then be read again into a spare block, which
//! takes its place, while the first read keeps the old one for as long as it likes.

use anyhow::Result;

use crate::checkpoint::Pieces;
use crate::compute::Expert;
use crate::os::{Extent, Pages};

pub struct Block {
    /// The memory, which is absent while a read has it.
    pub pages: Option<Pages>,
    /// Where the piece starts in the pages.
    pub lead: usize,
}

/// A block for each piece of one expert.
pub struct Buffer(pub Vec<Block>);

impl Buffer {
    /// The expert in a buffer that has been filled.
    pub fn view(&self, pieces: &Pieces) -> Expert<'_> {
        pieces.view(|piece| self.piece(piece, pieces.list[piece].bytes()))
    }

    pub fn piece(&self, piece: usize, bytes: usize) -> &[u8] {
        let Block { pages, lead } = &self.0[piece];
        &pages.as_ref().expect("a filled buffer has all its blocks")[*lead..][..bytes]
    }

    pub fn pages_mut(&mut self) -> Vec<&mut Pages> {
        self.0.iter_mut().flat_map(|block| &mut block.pages).collect()
    }
}

pub struct Buffers {
    block_bytes: Vec<usize>,
    free: Vec<Buffer>,
    spare_blocks: Vec<Pages>,
    /// How many buffers exist: cached, being read or free. Each is made when first needed.
    count: usize,
    most: usize,
}

impl Buffers {
    pub fn new(pieces: &Pieces) -> Self {
        let block_bytes = pieces.list.iter().map(|piece| Extent::room_for(piece.bytes())).collect();
        Self { block_bytes, free: Vec::new(), spare_blocks: Vec::new(), count: 0, most: 0 }
    }

    /// The memory that one takes.
    pub fn bytes_each(&self) -> usize {
        self.block_bytes.iter().map(|&bytes| Pages::rounded(bytes) + size_of::<Block>()).sum()
    }

    /// The memory of the spare blocks, if `orphans` reads may outlive their buffers.
    pub fn spare_bytes(&self, orphans: usize) -> usize {
        let largest = self.block_bytes.iter().copied().max().unwrap_or(0);
        (self.block_bytes.len() + orphans) * Pages::rounded(largest)
    }

    /// Buffers beyond `most` go back to the system, now or when they are released.
    pub fn limit(&mut self, most: usize) {
        self.most = most;
        while self.count > most && self.free.pop().is_some() {
            self.count -= 1;
        }
    }

    #[cfg(test)]
    pub fn counts(&self) -> (usize, usize) {
        (self.count, self.free.len())
    }

    pub fn take(&mut self) -> Option<Result<Buffer>> {
        self.free.pop().map(Ok).or_else(|| self.make())
    }

    /// A new one, if the limit allows it.
    pub fn make(&mut self) -> Option<Result<Buffer>> {
        let made = (self.count < self.most).then(|| Pages::side_by_side(&self.block_bytes))?;
        self.count += usize::from(made.is_ok());
        let block = |pages| Block { pages: Some(pages), lead: 0 };
        Some(made.map(|blocks| Buffer(blocks.into_iter().map(block).collect())))
    }

    pub fn release(&mut self, buffer: Buffer) {
        self.free.push(buffer);
        self.limit(self.most);
    }

    pub fn take_spare(&mut self, piece: usize) -> Result<Pages> {
        let bytes = self.block_bytes[piece];
        match self.spare_blocks.iter().position(|block| block.len() == bytes) {
            Some(at) => Ok(self.spare_blocks.remove(at)),
            None => Pages::for_weights(bytes),
        }
    }

    pub fn release_spare(&mut self, block: Pages) {
        if self.spare_blocks.len() == self.block_bytes.len() {
            self.spare_blocks.remove(0);
        }
        self.spare_blocks.push(block);
    }
}
