//! The shaders, from WGSL to what a driver takes.
//!
//! wgpu would let drivers fuse and reorder float operations, so naga translates them here, and the result is amended.

use anyhow::{Context, Result, anyhow};
use naga::back::{msl, spv};
use naga::valid::{Capabilities, ModuleInfo, ValidationFlags, Validator};
use serde::{Deserialize, Serialize};

pub const ENTRY_POINT: &str = "product";
pub const THREADS: u32 = 128;
/// The outputs of a tile.
pub const TILE_OUTPUTS: usize = 128;
/// The rows of a low tile, which suits most experts, and of a high one.
pub const TILE_ROWS: [usize; 2] = [16, 32];
pub const BINDINGS: u32 = 5;

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash, Serialize, Deserialize)]
#[serde(rename_all = "lowercase")]
pub enum Kernel {
    Packed,
    Floats,
}

impl Kernel {
    pub const ALL: [Self; 2] = [Self::Packed, Self::Floats];

    pub fn name(self) -> &'static str {
        match self {
            Self::Packed => "packed integers",
            Self::Floats => "floats",
        }
    }
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub enum Format {
    Int8,
    Mxfp4,
}

#[derive(Clone, Copy, Debug, PartialEq, Eq, Hash)]
pub struct Shader {
    pub kernel: Kernel,
    pub format: Format,
    pub tile_rows: usize,
    /// Whether it only repeats the kernel's instruction, for a benchmark.
    pub is_ceiling: bool,
}

impl Shader {
    /// Those that make products.
    pub fn all() -> impl Iterator<Item = Self> {
        let pairs = Kernel::ALL.map(|kernel| [(kernel, Format::Int8), (kernel, Format::Mxfp4)]);
        pairs.into_iter().flatten().flat_map(|(kernel, format)| {
            TILE_ROWS.map(|tile_rows| Self { kernel, format, tile_rows, is_ceiling: false })
        })
    }

    pub fn wgsl(self) -> String {
        let format = match self.format {
            Format::Int8 => include_str!("source/int8.wgsl"),
            Format::Mxfp4 => include_str!("source/mxfp4.wgsl"),
        };
        let kernel = match self.kernel {
            _ if self.is_ceiling => include_str!("source/ceiling.wgsl"),
            Kernel::Packed => include_str!("source/packed.wgsl"),
            Kernel::Floats => include_str!("source/floats.wgsl"),
        };
        let rows_each = self.tile_rows / 4;
        let is_packed = self.kernel == Kernel::Packed;
        let constants =
            format!("const ROWS_EACH = {rows_each}u;\nconst IS_PACKED = {is_packed};\n");
        let text = [&constants, include_str!("source/tile.wgsl"), format, kernel].concat();
        unrolled(&mut text.lines(), rows_each)
    }

    fn parsed(self) -> Result<(naga::Module, ModuleInfo)> {
        let text = self.wgsl();
        let module = naga::front::wgsl::parse_str(&text)
            .map_err(|error| anyhow!(error.emit_to_string(&text)))?;
        let info = Validator::new(ValidationFlags::all(), Capabilities::default())
            .validate(&module)
            .map_err(|error| anyhow!(error.emit_to_string(&text)))?;
        Ok((module, info))
    }

    pub fn spirv(self) -> Result<Vec<u32>> {
        let (module, info) = self.parsed()?;
        let options = spv::Options {
            lang_version: (1, 3),
            flags: spv::WriterFlags::empty(),
            zero_initialize_workgroup_memory: spv::ZeroInitializeWorkgroupMemoryMode::None,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..spv::Options::default()
        };
        Ok(without_contraction(&spv::write_vec(&module, &info, &options, None)?))
    }

    pub fn msl(self) -> Result<String> {
        let (module, info) = self.parsed()?;
        let slot = |binding: u32| {
            let buffer = Some(binding as u8);
            let target = msl::BindTarget { buffer, mutable: true, ..msl::BindTarget::default() };
            (naga::ResourceBinding { group: 0, binding }, target)
        };
        let resources = msl::EntryPointResources {
            resources: (0..BINDINGS).map(slot).collect(),
            sizes_buffer: Some(BINDINGS as u8),
            ..msl::EntryPointResources::default()
        };
        let options = msl::Options {
            lang_version: (2, 4),
            per_entry_point_map: [(ENTRY_POINT.into(), resources)].into(),
            fake_missing_bindings: false,
            zero_initialize_workgroup_memory: false,
            force_loop_bounding: false,
            emit_int_div_checks: false,
            ..msl::Options::default()
        };
        let (text, _) = msl::write_string(&module, &info, &options, &Default::default())?;
        for_passthrough(&text)
    }
}

/// Repeats the lines between `#each NAME COUNT` and its `#end`, each time in a scope where NAME is a constant.
fn unrolled<'a>(lines: &mut impl Iterator<Item = &'a str>, rows_each: usize) -> String {
    let mut text = String::new();
    while let Some(line) = lines.next() {
        match Vec::from_iter(line.split_whitespace())[..] {
            ["#end"] => break,
            ["#each", name, count] => {
                let count = match count {
                    "ROWS_EACH" => rows_each,
                    _ => count.trim_end_matches('u').parse().expect("a count is a number"),
                };
                let body = unrolled(lines, rows_each);
                text.extend(
                    (0..count).map(|value| format!("{{\nconst {name} = {value}u;\n{body}}}\n")),
                );
            }
            _ => text.extend([line, "\n"]),
        }
    }
    text
}

/// Decorates each float operation with `NoContraction`, so that the driver rounds it as written.
fn without_contraction(words: &[u32]) -> Vec<u32> {
    const HEADER_WORDS: usize = 5;
    const DECORATE: u32 = 71;
    const MEMBER_DECORATE: u32 = 72;
    const NO_CONTRACTION: u32 = 42;
    /// `OpFAdd`, `OpFSub`, `OpFMul` and `OpVectorTimesScalar`
    const ARITHMETIC: [u32; 4] = [129, 131, 133, 142];
    const EXTENDED: u32 = 12;
    const FMA: u32 = 50;
    let mut decorations = Vec::new();
    let mut first_decoration = None;
    let mut at = HEADER_WORDS;
    while at < words.len() {
        let operation = words[at] & 0xffff;
        if [DECORATE, MEMBER_DECORATE].contains(&operation) {
            first_decoration.get_or_insert(at);
        }
        if ARITHMETIC.contains(&operation) || (operation == EXTENDED && words[at + 4] == FMA) {
            decorations.extend([3 << 16 | DECORATE, words[at + 2], NO_CONTRACTION]);
        }
        at += (words[at] >> 16) as usize;
    }
    let (before, after) = words.split_at(first_decoration.expect("bindings are decorated"));
    [before, &decorations, after].concat()
}

/// Turns Metal's fast math off, and does without the arguments that wgpu supplies only to its own translations:
/// workgroup memory becomes local, and the buffers' sizes, which nothing reads, become a constant.
fn for_passthrough(text: &str) -> Result<String> {
    let start = text.find(&format!("void {ENTRY_POINT}(")).context("the MSL has no entry point")?;
    let (before, kernel) = text.split_at(start);
    let (signature, body) = kernel.split_once("\n) {\n").context("the MSL has no kernel body")?;
    let mut arguments = Vec::new();
    let mut locals = String::new();
    for line in signature.lines() {
        if let Some(variable) = line.strip_prefix(", threadgroup ") {
            locals += &format!("    threadgroup {};\n", variable.replace('&', ""));
        } else if !line.contains("_buffer_sizes") {
            arguments.push(line);
        }
    }
    let (declarations, attributes) = before.rsplit_once('\n').context("the MSL is one line")?;
    Ok(format!(
        "#pragma METAL fp math_mode(safe)\n#pragma METAL fp contract(off)\n{declarations}\n\
         constant _mslBufferSizes _buffer_sizes = {{}};\n{attributes}{}\n) {{\n{locals}{body}",
        arguments.join("\n")
    ))
}

#[cfg(test)]
mod tests {
    use super::*;

    #[test]
    fn every_shader_becomes_msl_that_needs_only_its_five_buffers() {
        // The macOS workflow has Apple's compiler read them there.
        let directory = std::env::var_os("MSL_DIRECTORY").map(std::path::PathBuf::from);
        for (number, shader) in Shader::all().enumerate() {
            let text = shader.msl().unwrap();
            let kernel = text.split_once("void product(").unwrap().1;
            let (signature, body) = kernel.split_once("\n) {\n").unwrap();
            let slots = signature.split("[[buffer(").skip(1).map(|rest| &rest[..1]);
            let expected = match shader.format {
                Format::Int8 => "0124",
                Format::Mxfp4 => "01234",
            };
            assert_eq!(String::from_iter(slots), expected, "{signature}");
            assert!(!signature.contains("threadgroup "), "{signature}");
            assert_eq!(body.lines().take_while(|line| line.contains("threadgroup ")).count(), 4);
            assert!(text.starts_with("#pragma METAL fp math_mode(safe)"));
            assert!(!text.contains("_buffer_sizes.size"));
            if let Some(directory) = &directory {
                std::fs::write(directory.join(format!("{number}.metal")), text).unwrap();
            }
        }
    }

    #[test]
    fn spirv_forbids_contracting_a_product_or_a_multiply_add_and_nothing_else() {
        let header = [0; 5];
        let binding = [4 << 16 | 71, 1, 33, 0];
        let product = [5 << 16 | 133, 2, 10, 3, 4];
        let integer_sum = [5 << 16 | 128, 2, 11, 3, 4];
        let fma = [8 << 16 | 12, 2, 12, 1, 50, 3, 4, 5];
        let maximum = [7 << 16 | 12, 2, 13, 1, 40, 3, 4];
        let rest = [&binding[..], &product, &integer_sum, &fma, &maximum].concat();
        let added = [3 << 16 | 71, 10, 42, 3 << 16 | 71, 12, 42];
        assert_eq!(
            without_contraction(&[&header[..], &rest].concat()),
            [&header[..], &added, &rest].concat()
        );
    }
}
