//! Shrinking, with the very pixels of Pillow, on which the model was trained.

use super::Size;

/// The filter's weights are integers with so many bits after the point.
const WEIGHT_BITS: u32 = 22;

/// RGB or RGBA, row by row.
pub struct Raster {
    pub size: Size,
    pub channels: usize,
    pub samples: Vec<u8>,
}

/// The inputs of one output, from `first` on.
struct Taps {
    first: usize,
    weights: Vec<i32>,
}

fn bicubic(t: f64) -> f64 {
    match t {
        ..1.0 => (1.5 * t - 2.5) * t * t + 1.0,
        ..2.0 => (((t - 5.0) * t + 8.0) * t - 4.0) * -0.5,
        _ => 0.0,
    }
}

impl Taps {
    /// The filter widens with the ratio, so that every input counts.
    fn new(output: usize, inputs: usize, outputs: usize) -> Self {
        let ratio = inputs as f64 / outputs as f64;
        let centre = (output as f64 + 0.5) * ratio;
        let first = (centre - 2.0 * ratio + 0.5) as usize;
        let end = inputs.min((centre + 2.0 * ratio + 0.5) as usize);
        let weight = |input: usize| bicubic(((input as f64 - centre + 0.5) * (1.0 / ratio)).abs());
        let total: f64 = (first..end).map(weight).sum();
        let whole = |input| (weight(input) / total * f64::from(1 << WEIGHT_BITS)).round() as i32;
        Self { first, weights: (first..end).map(whole).collect() }
    }
}

fn rounded(sum: i32) -> u8 {
    ((sum + (1 << (WEIGHT_BITS - 1))) >> WEIGHT_BITS).clamp(0, 255) as u8
}

impl Raster {
    /// Colours are weighted by their alpha meanwhile, so that hidden ones do not bleed.
    pub fn filtered(mut self, size: Size) -> Self {
        self.change_colours(|colour, alpha| (colour * alpha + 127) / 255);
        if size.width != self.size.width {
            self = self.filtered_across(size.width);
        }
        if size.height != self.size.height {
            self = self.filtered_down(size.height);
        }
        self.change_colours(|colour, alpha| (255 * colour / alpha.max(1)).min(255));
        self
    }

    fn change_colours(&mut self, change: impl Fn(u32, u32) -> u32) {
        if self.channels < 4 {
            return;
        }
        for [colours @ .., alpha] in self.samples.as_chunks_mut::<4>().0 {
            *colours = colours.map(|colour| change(colour.into(), (*alpha).into()) as u8);
        }
    }

    fn rows(&self) -> std::slice::ChunksExact<'_, u8> {
        self.samples.chunks_exact(self.size.width * self.channels)
    }

    fn filtered_across(self, width: usize) -> Self {
        let all_taps = Vec::from_iter((0..width).map(|x| Taps::new(x, self.size.width, width)));
        let mut samples = Vec::with_capacity(width * self.size.height * self.channels);
        for row in self.rows() {
            for Taps { first, weights } in &all_taps {
                let mut sums = [0; 4];
                let pixels = row[first * self.channels..].chunks_exact(self.channels);
                for (pixel, weight) in pixels.zip(weights) {
                    for (sum, &sample) in sums.iter_mut().zip(pixel) {
                        *sum += weight * i32::from(sample);
                    }
                }
                samples.extend(&sums.map(rounded)[..self.channels]);
            }
        }
        Self { size: Size { width, ..self.size }, samples, ..self }
    }

    fn filtered_down(self, height: usize) -> Self {
        let mut sums = vec![0; self.size.width * self.channels];
        let mut samples = Vec::with_capacity(height * sums.len());
        for Taps { first, weights } in (0..height).map(|y| Taps::new(y, self.size.height, height)) {
            sums.fill(0);
            for (row, weight) in self.rows().skip(first).zip(weights) {
                for (sum, &sample) in sums.iter_mut().zip(row) {
                    *sum += weight * i32::from(sample);
                }
            }
            samples.extend(sums.iter().copied().map(rounded));
        }
        Self { size: Size { height, ..self.size }, samples, ..self }
    }

    /// Each output copies one input.
    pub fn picked(self, size: Size) -> Self {
        let columns = picks(self.size.width, size.width);
        let mut samples = Vec::with_capacity(size.area() * self.channels);
        for y in picks(self.size.height, size.height) {
            for x in &columns {
                let start = (y * self.size.width + x) * self.channels;
                samples.extend(&self.samples[start..][..self.channels]);
            }
        }
        Self { size, samples, ..self }
    }
}

/// Pillow adds up the ratio, which rounds otherwise than a product would.
fn picks(inputs: usize, outputs: usize) -> Vec<usize> {
    let ratio = inputs as f64 / outputs as f64;
    let places = std::iter::successors(Some(ratio / 2.0), |place| Some(place + ratio));
    places.take(outputs).map(|place| (place as usize).min(inputs - 1)).collect()
}
