//! A pass: rows of any number of sequences, carried through the layers once.

use anyhow::Result;

use super::feed_forward::Tiles;
use super::residual::Stream;
use super::script::RowKey;
use super::sequence::{Role, Run, Runs, Sequence};
use super::{ExpertSource, FeedForward, Layer, Model, Spine};
use crate::compute::{Device, LOGIT_ROWS, non_finite};

pub enum Start<D: Device> {
    From(Sequence<D>),
    /// Starts where an earlier extension of the same pass ends.
    ForkOf(usize),
}

/// New positions for one sequence.
pub struct Extension<'a, D: Device> {
    pub start: Start<D>,
    /// An extension with no ids is only there to be forked from, and must start from a sequence.
    pub ids: &'a [u32],
    /// How many of the last positions need logits.
    pub logits: usize,
    pub role: Role,
}

/// The drafts that a sequence accepts: the first `count` on the path that ends with the extension `branch`.
pub struct Accepted {
    pub sequence: usize,
    pub branch: usize,
    /// At most a tile.
    pub count: usize,
}

/// A pass owns its sequences until it has finished, so none can be used half advanced. It may be put
/// aside between layers, and after a failed layer that layer may be tried again.
pub struct Pass<D: Device> {
    sequences: Vec<Sequence<D>>,
    tiles: Vec<Tile<D>>,
    wanted: Vec<Wanted>,
    /// Each sequence's last row, ascending. Drafts are left out.
    last_rows: Vec<usize>,
    roles: Vec<Role>,
    /// For each row, if a benchmark has set a script.
    keys: Vec<RowKey>,
    spare_states: Vec<D::DeltaState>,
    /// With the pending rows that KDA layers take in.
    rows: usize,
    layer: usize,
    /// Whether `layer` has had its attention, which changes the sequences and must not be repeated.
    attended: bool,
}

/// As many rows as the device takes at once.
struct Tile<D: Device> {
    runs: Vec<Run>,
    stream: Stream<D>,
}

/// A row that needs logits.
struct Wanted {
    row: usize,
    sequence: usize,
    position: usize,
}

/// A pass's embeddings on the device. Reading them may fail, so it comes before any sequence is at
/// stake.
pub struct Embedded<D: Device> {
    tiles: Vec<Stream<D>>,
    rows: usize,
}

impl<D: Device> Embedded<D> {
    /// `embed` returns the embeddings of some inputs, end to end.
    pub fn new<T: Sync>(
        model: &Model<D>,
        d: &D,
        inputs: &[T],
        embed: impl Fn(&[T]) -> Result<Vec<f32>> + Sync,
    ) -> Result<Self> {
        let tile = |inputs| Ok(Stream::new(d.upload(&embed(inputs)?, model.config.hidden_size)));
        let rows = inputs.len();
        let tiles =
            d.compute(rows, || inputs.chunks(d.tile_rows()).map(tile).collect::<Result<_>>())?;
        Ok(Self { tiles, rows })
    }
}

impl<D: Device> Pass<D> {
    /// `embedded` has the ids of all `extensions`, end to end.
    pub fn new(
        model: &Model<D>,
        d: &D,
        extensions: Vec<Extension<D>>,
        embedded: Embedded<D>,
    ) -> Self {
        let mut sequences = Vec::<Sequence<D>>::new();
        let mut wanted = Vec::new();
        let mut rows = 0;
        let mut runs = Vec::<Vec<Run>>::new();
        let mut last_rows = Vec::new();
        let roles = Vec::from_iter(extensions.iter().map(|extension| extension.role));
        let mut keys = Vec::new();
        let mut pending = 0;
        // For each transient sequence, the tile and the run that last needs its state.
        let mut last_uses = Vec::new();
        for (index, Extension { start, ids, logits, role }) in extensions.into_iter().enumerate() {
            assert!(logits <= ids.len());
            let (mut sequence, mut forks) = match start {
                Start::From(sequence) => (sequence, None),
                Start::ForkOf(parent) => (
                    Sequence { positions: sequences[parent].positions, ..model.new_sequence() },
                    Some(parent),
                ),
            };
            pending += sequence.layers.iter().map(|state| state.pending).max().unwrap_or(0);
            if model.script.is_some() {
                let positions = ids.iter().zip(sequence.positions..);
                keys.extend(positions.map(|(&id, position)| RowKey { id, position }));
            }
            let end = rows + ids.len();
            let end_position = sequence.positions + ids.len();
            wanted.extend((1..=logits).rev().map(|back| Wanted {
                row: end - back,
                sequence: index,
                position: end_position - back,
            }));
            let mut row = rows;
            last_uses.push((role != Role::Lasting).then_some((0, 0)));
            while row < end {
                let tile = row / d.tile_rows();
                let first = row % d.tile_rows();
                let count = (d.tile_rows() - first).min(end - row);
                runs.resize_with(tile + 1, Vec::new);
                for used in forks.into_iter().chain([index]) {
                    if let Some(last) = &mut last_uses[used] {
                        *last = (tile, runs[tile].len());
                    }
                }
                runs[tile].push(Run {
                    sequence: index,
                    rows: first..first + count,
                    first_position: sequence.positions,
                    role,
                    forks: forks.take(),
                    releases: Vec::new(),
                });
                sequence.positions += count;
                row += count;
            }
            rows = end;
            sequences.push(sequence);
            last_rows.extend((!ids.is_empty() && role != Role::Draft).then(|| end - 1));
        }
        for (sequence, last) in last_uses.into_iter().enumerate() {
            if let Some((tile, run)) = last {
                runs[tile][run].releases.push(sequence);
            }
        }
        assert_eq!(embedded.rows, rows, "the embeddings are those of the extensions");
        let tiles = runs.into_iter().zip(embedded.tiles);
        let tiles = tiles.map(|(runs, stream)| Tile { runs, stream }).collect();
        Self {
            sequences,
            tiles,
            wanted,
            last_rows,
            roles,
            keys,
            spare_states: Vec::new(),
            rows: rows + pending,
            layer: 0,
            attended: false,
        }
    }

    pub fn layers_done(&self) -> usize {
        self.layer
    }

    /// Carries all rows through the next layer, whose matrices are in `w`.
    pub fn advance(
        &mut self,
        model: &Model<D>,
        d: &D,
        w: &Spine<D>,
        experts: &mut impl ExpertSource,
    ) -> Result<()> {
        d.compute(self.rows, || {
            if !self.attended {
                self.attend(model, d, w);
                self.attended = true;
            }
            self.feed_forward(model, d, w, experts)?;
            self.layer += 1;
            self.attended = false;
            Ok(())
        })
    }

    fn attend(&mut self, model: &Model<D>, d: &D, w: &Spine<D>) {
        let layer = &model.layers[self.layer];
        let Self { tiles, sequences, spare_states, roles, layer: number, .. } = self;
        let number = *number;
        let has_pending = sequences.iter().any(|sequence| sequence.has_pending(number));
        let prepare = |Tile { stream, .. }: &mut Tile<D>| {
            let x = layer.attention_input.read(d, stream);
            if number.is_multiple_of(model.config.attn_res_block_size) {
                stream.close_block();
            }
            layer.attention.prepare(d, w, x, has_pending)
        };
        let mut finish = |Tile { runs, stream }: &mut Tile<D>, prepared| {
            let view = Runs { runs, sequences, layer: number, spare: spare_states };
            stream.add(d, layer.attention.finish(d, w, prepared, view));
            let released = runs.iter().flat_map(|run| &run.releases);
            for &released in released.filter(|&&sequence| roles[sequence] == Role::Transient) {
                let state = &mut sequences[released].layers[number];
                state.entries = Default::default();
                state.index_keys = Default::default();
            }
        };
        let mut ahead = None;
        let mut rest = &mut tiles[..];
        while let Some(tile) = rest.split_off_first_mut() {
            let prepared = ahead.take().unwrap_or_else(|| prepare(tile));
            match rest.first_mut().filter(|_| d.waits_for_products()) {
                Some(next) => ahead = d.beside(|| Some(prepare(next)), || finish(tile, prepared)).0,
                None => finish(tile, prepared),
            }
        }
    }

    /// Changes nothing if it fails.
    fn feed_forward(
        &mut self,
        model: &Model<D>,
        d: &D,
        w: &Spine<D>,
        experts: &mut impl ExpertSource,
    ) -> Result<()> {
        let layer = &model.layers[self.layer];
        match &layer.feed_forward {
            FeedForward::Dense(mlp) => {
                for Tile { stream, .. } in &mut self.tiles {
                    stream.add(d, mlp.forward(d, w, &layer.feed_forward_input.read(d, stream)));
                }
            }
            FeedForward::Experts(moe) => {
                let input =
                    |tile: usize| layer.feed_forward_input.read(d, &self.tiles[tile].stream);
                let guess = || match model.layers.get(self.layer + 1) {
                    Some(Layer {
                        feed_forward: FeedForward::Experts(next),
                        feed_forward_input: tap,
                        ..
                    }) => {
                        // What goes wrong here is reported by the real routing.
                        next.route(d, &tap.read(d, &self.tiles[0].stream), || {})
                            .unwrap_or_default()
                    }
                    _ => Vec::new(),
                };
                let tiles = Tiles {
                    count: self.tiles.len(),
                    input: &input,
                    last_rows: &self.last_rows,
                    guess: &guess,
                    script: model.script.as_deref().map(|script| (script, &self.keys[..])),
                };
                let outputs = moe.forward(d, w, tiles, experts)?;
                for (tile, out) in self.tiles.iter_mut().zip(outputs) {
                    tile.stream.add(d, out);
                }
            }
        }
        Ok(())
    }

    /// After the last layer: shows `visit` the extension, position and logits of each row that
    /// needs them, in order.
    pub fn read_logits(
        &self,
        model: &Model<D>,
        d: &D,
        mut visit: impl FnMut(usize, usize, &[f32]) + Send,
    ) -> Result<()> {
        assert_eq!(self.layer, model.layers.len(), "a pass finishes after its last layer");
        let tile_of = |wanted: &Wanted| wanted.row / d.tile_rows();
        d.compute(self.rows, || {
            let tiles = self.wanted.chunk_by(|a, b| tile_of(a) == tile_of(b));
            for wanted in tiles.flat_map(|wanted| wanted.chunks(LOGIT_ROWS)) {
                let x = model.output.read(d, &self.tiles[tile_of(&wanted[0])].stream);
                let rows: Vec<_> =
                    wanted.iter().map(|wanted| (&x, wanted.row % d.tile_rows())).collect();
                let mut finite = true;
                d.download(&d.linear(&model.lm_head, &d.gather(&rows)), |row, logits| {
                    finite &= logits.iter().fold(true, |finite, logit| finite & logit.is_finite());
                    if finite {
                        visit(wanted[row].sequence, wanted[row].position, logits);
                    }
                })?;
                anyhow::ensure!(finite, non_finite("logits"));
            }
            Ok(())
        })
    }

    /// The sequences, with the drafts that they have accepted.
    pub fn finish(mut self, model: &Model<D>, d: &D, accepted: &[Accepted]) -> Vec<Sequence<D>> {
        let mut branches = Vec::new();
        for accepted in accepted {
            let Accepted { sequence, branch, count } = *accepted;
            let positions = self.sequences[sequence].positions;
            let layers = std::mem::take(&mut self.sequences[branch].layers);
            branches.push((sequence, positions..positions + count, layers));
        }
        // The other forks go first, since a segment that a fork shares is never appended to.
        for (sequence, &role) in self.sequences.iter_mut().zip(&self.roles) {
            if role != Role::Lasting {
                sequence.layers.clear();
            }
        }
        d.compute(self.rows, || {
            for (sequence, positions, layers) in branches {
                self.sequences[sequence].accept(d, &model.config, positions, layers);
            }
        });
        self.sequences
    }

    /// After a layer: the running sum of every row, end to end.
    pub fn running_sums(&self, d: &D, hidden: usize) -> Result<Vec<f32>> {
        let mut sums = Vec::with_capacity(self.rows * hidden);
        for sum in self.tiles.iter().flat_map(|tile| tile.stream.sum()) {
            d.download(sum, |_, row| sums.extend(row))?;
        }
        Ok(sums)
    }
}
