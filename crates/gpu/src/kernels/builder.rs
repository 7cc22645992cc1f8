//! A kernel in the making. Binding a resource gives the name by which the template knows it.

use std::collections::HashMap;

use hf2q_graph::{KvCacheId, KvType, PAGE_ROWS, Rows, ValueId, Weight};
use minijinja::{Value, context};

use super::kv_cache::{self, KvSide};
use super::launch::{Grid, Launch};
use super::task::Width;
use super::{Binding, FusedGraph, GpuKernel, Resource, ScratchBuffer};
use crate::device::tiles::ThreadShare;

pub(super) struct KernelBuilder<'a> {
    pub fused: FusedGraph<'a>,
    rows: Rows,
    bindings: Vec<Binding>,
    declarations: Vec<Value>,
    /// The keys and values that it has bound in several pieces.
    split_caches: Vec<Value>,
    /// The WGSL function that gives each value.
    pub functions: HashMap<ValueId, String>,
    pub formulas: Vec<Value>,
    pub epilogues: Vec<Value>,
    pub is_divisible: bool,
    pub can_pair: bool,
    /// Whether a thread takes four neighbouring columns, which it then loads and stores together.
    pub takes_fours: bool,
    /// What a profile calls it, after its template's name.
    pub detail: String,
}

impl<'a> KernelBuilder<'a> {
    /// For a kernel over the rows that `value` has.
    pub fn new(fused: FusedGraph<'a>, value: ValueId) -> Self {
        let mut builder = Self {
            fused,
            rows: fused.setting.graph.node(value).rows,
            bindings: Vec::new(),
            declarations: Vec::new(),
            split_caches: Vec::new(),
            functions: HashMap::new(),
            formulas: Vec::new(),
            epilogues: Vec::new(),
            is_divisible: false,
            can_pair: false,
            takes_fours: false,
            detail: String::new(),
        };
        builder.bind("batch".to_owned(), Resource::Step, "u32", false);
        builder
    }

    pub fn width(&self) -> Width {
        self.fused.setting.mode.width(self.rows)
    }

    /// What a thread of a dense matmul takes in this kernel's steps.
    pub fn share(&self) -> ThreadShare {
        let tiles = self.fused.setting.abilities.tiles;
        match self.width() {
            Width::One => tiles.one,
            Width::Few => tiles.few,
            _ => tiles.several,
        }
    }

    /// Whether its steps have so few rows that their kernels are worth pairing, and small enough for it.
    pub fn has_few_rows(&self) -> bool {
        self.width() <= Width::Few
    }

    /// The most rows that the kernel runs on.
    pub fn most_rows(&self) -> usize {
        self.capacity().min(self.width().most_rows())
    }

    /// The rows that its buffers have room for.
    pub fn capacity(&self) -> usize {
        self.fused.setting.capacity(self.rows)
    }

    pub fn kv_type(&self) -> String {
        self.fused.setting.kv_type.to_string()
    }

    /// The type in which a KV cache holds four channels.
    pub fn cache_element(&self) -> &'static str {
        match self.fused.setting.kv_type {
            KvType::F32 => "vec4<f32>",
            KvType::F16 => "vec2<u32>",
            KvType::Q8 => "u32",
        }
    }

    pub fn read(&mut self, resource: Resource, element: &str) -> String {
        self.bind(format!("in_{}", self.bindings.len()), resource, element, false)
    }

    pub fn write(&mut self, resource: Resource, element: &str) -> String {
        self.bind(format!("out_{}", self.bindings.len()), resource, element, true)
    }

    /// For memory that the host reads or writes while the kernel runs.
    pub fn share_with_host(&mut self, resource: Resource, element: &str) -> String {
        let name = self.write(resource, element);
        if let Some(declaration) = self.declarations.last_mut() {
            *declaration = context! { is_volatile => true, ..declaration.clone() };
        }
        name
    }

    /// The name to give to `load_cache` in `common.wgsl`.
    pub fn read_cache(&mut self, cache: KvCacheId, side: KvSide, element: &str) -> String {
        self.bind_cache(cache, side, element, false)
    }

    /// The name to give to `store_cache` in `common.wgsl`, which stores a `u32`.
    pub fn write_cache(&mut self, cache: KvCacheId, side: KvSide) -> String {
        self.bind_cache(cache, side, "u32", true)
    }

    fn bind_cache(&mut self, cache: KvCacheId, side: KvSide, element: &str, is_written: bool) -> String {
        let setting = self.fused.setting;
        let shape = setting.graph.kv_caches()[cache.0];
        let pages = if shape.window.is_some() { setting.window_pages } else { setting.pages };
        let page_bytes = side.page_bytes(shape, setting.kv_type);
        let piece_pages = kv_cache::piece_pages(setting.abilities.binding_bytes, page_bytes);
        let mut bind_piece = |piece| {
            let resource = Resource::KvCache { cache, side, piece };
            if is_written { self.write(resource, element) } else { self.read(resource, element) }
        };
        if pages <= piece_pages {
            return bind_piece(0);
        }
        let pieces: Vec<String> = (0..pages.div_ceil(piece_pages)).map(bind_piece).collect();
        let name = format!("split_{}", pieces[0]);
        let length = piece_pages as u64 * page_bytes / element_bytes(element);
        self.split_caches.push(context! { name => &name, pieces, length, element, is_written });
        name
    }

    pub fn vector(&mut self, weight: &Weight) -> String {
        self.read(Resource::Vector(weight.clone()), "f32")
    }

    pub fn store(&mut self, value: ValueId) -> String {
        self.write(Resource::Value(value), "f32")
    }

    fn bind(&mut self, name: String, resource: Resource, element: &str, is_written: bool) -> String {
        let access = if is_written { "read_write" } else { "read" };
        self.declarations.push(context! { name => &name, element, access });
        self.bindings.push(Binding { resource, is_written });
        name
    }

    pub fn finish(
        mut self,
        template: &'static str,
        threads: usize,
        tiling: (Grid, usize),
        work: [usize; 2],
        own: Value,
    ) -> GpuKernel {
        let subgroup = own.get_attr("subgroup").ok().and_then(|lanes| lanes.as_usize());
        let probed_subgroup = if self.fused.setting.abilities.subgroup_varies { subgroup } else { None };
        let probe =
            probed_subgroup.map(|_| self.write(Resource::Scratch(ScratchBuffer::SubgroupSize, 4), "u32"));
        let arguments = context! {
            probe,
            threads,
            page_rows => PAGE_ROWS,
            count_at => usize::from(self.rows == Rows::Output),
            is_narrow => self.width().is_narrow(),
            is_divisible => self.is_divisible,
            unroll => self.fused.setting.abilities.unroll,
            bindings => self.declarations,
            split_caches => self.split_caches,
            formulas => self.formulas,
            epilogues => self.epilogues,
            ..own
        };
        let (grid, across) = tiling;
        GpuKernel {
            template,
            name: format!("{} {}", template.trim_end_matches(".wgsl"), self.detail).trim_end().to_owned(),
            key: format!("{template} {arguments}"),
            arguments,
            bindings: self.bindings,
            threads,
            can_pair: self.can_pair,
            probed_subgroup,
            launch: Launch { rows: self.rows, grid, across, is_divisible: self.is_divisible, work },
        }
    }
}

fn element_bytes(element: &str) -> u64 {
    match element {
        "u32" => 4,
        "vec2<u32>" | "vec4<f16>" => 8,
        "vec4<u32>" | "vec4<f32>" => 16,
        _ => unreachable!("a KV cache is not read as {element}"),
    }
}
