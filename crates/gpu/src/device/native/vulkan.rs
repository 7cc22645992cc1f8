//! Vulkan.

use std::ptr::NonNull;
use std::sync::Arc;

use ash::ext::{external_memory_host, memory_budget};
use ash::vk;
use wgpu::hal::api::Vulkan;
use wgpu::hal::vulkan::CreateDeviceCallback;
use wgpu::{Adapter, Buffer, Device, DeviceDescriptor, DeviceType, Queue};

use super::{Pages, Pinned, Side, page_bytes};
use crate::device::residency::ResidencySet;

const HOST_MEMORY: vk::ExternalMemoryHandleTypeFlags = vk::ExternalMemoryHandleTypeFlags::HOST_ALLOCATION_EXT;

pub fn prepare() {}

/// Vulkan's memory stays resident unasked.
pub fn residency_set<'b>(_: &Device, _: impl Iterator<Item = &'b Buffer>) -> Option<Arc<dyn ResidencySet>> {
    None
}

fn memory_properties(adapter: &Adapter) -> Option<vk::PhysicalDeviceMemoryProperties> {
    // SAFETY: the handles are live while `adapter` is, and the query neither changes nor destroys them.
    unsafe {
        let adapter = adapter.as_hal::<Vulkan>()?;
        let instance = adapter.shared_instance().raw_instance();
        Some(instance.get_physical_device_memory_properties(adapter.raw_physical_device()))
    }
}

/// The size of the card's own memory.
pub fn heap(adapter: &Adapter) -> Option<u64> {
    let properties = memory_properties(adapter)?;
    Some(properties.memory_heaps[own_heap(&properties)?].size)
}

/// The size of the memory that the host caches and the GPU can read.
pub fn host_heap(adapter: &Adapter) -> Option<u64> {
    let properties = memory_properties(adapter)?;
    let ty = properties.memory_types[pinned_type(&properties, Side::Host, u32::MAX)?];
    Some(properties.memory_heaps[ty.heap_index as usize].size)
}

/// Among the types whose bits are set in `allowed`.
fn pinned_type(properties: &vk::PhysicalDeviceMemoryProperties, side: Side, allowed: u32) -> Option<usize> {
    let flags = vk::MemoryPropertyFlags::HOST_COHERENT
        | match side {
            Side::Host => vk::MemoryPropertyFlags::HOST_CACHED,
            Side::Card => vk::MemoryPropertyFlags::DEVICE_LOCAL,
        };
    let types = properties.memory_types_as_slice();
    (0..types.len()).find(|&nth| allowed >> nth & 1 == 1 && types[nth].property_flags.contains(flags))
}

/// A buffer that wgpu does not own, and its memory.
struct Allocation {
    device: ash::Device,
    buffer: vk::Buffer,
    memory: vk::DeviceMemory,
}

impl Drop for Allocation {
    fn drop(&mut self) {
        // SAFETY: wgpu holds it until no work uses it. Every holder lets go of it before the device is closed.
        unsafe {
            self.device.destroy_buffer(self.buffer, None);
            self.device.free_memory(self.memory, None);
        }
    }
}

pub fn pin(device: &Device, bytes: u64, side: Side) -> Option<Pinned> {
    use vk::BufferUsageFlags as Uses;
    let info = vk::BufferCreateInfo::default()
        .size(bytes)
        .usage(Uses::STORAGE_BUFFER | Uses::TRANSFER_SRC | Uses::TRANSFER_DST);
    let usage = wgpu::BufferUsages::STORAGE | wgpu::BufferUsages::COPY_SRC | wgpu::BufferUsages::COPY_DST;
    let descriptor = wgpu::BufferDescriptor { label: None, size: bytes, usage, mapped_at_creation: false };
    // SAFETY: the handles are live while `device` is. The memory has the size and a type that the buffer needs, and
    // the descriptor says what the buffer was made with.
    unsafe {
        let own = device.as_hal::<Vulkan>()?;
        let raw = own.raw_device().clone();
        let instance = own.shared_instance().raw_instance();
        let properties = instance.get_physical_device_memory_properties(own.raw_physical_device());
        drop(own);
        let buffer = raw.create_buffer(&info, None).ok()?;
        let mut held = Allocation { device: raw.clone(), buffer, memory: vk::DeviceMemory::null() };
        let needs = raw.get_buffer_memory_requirements(buffer);
        let ty = pinned_type(&properties, side, needs.memory_type_bits)?;
        let info = vk::MemoryAllocateInfo::default().allocation_size(needs.size).memory_type_index(ty as u32);
        held.memory = raw.allocate_memory(&info, None).ok()?;
        raw.bind_buffer_memory(buffer, held.memory, 0).ok()?;
        let start = raw.map_memory(held.memory, 0, vk::WHOLE_SIZE, vk::MemoryMapFlags::empty()).ok()?;
        let start = NonNull::new(start.cast())?;

        let held = Arc::new(held);
        let kept = held.clone();
        let wrapped =
            wgpu::hal::vulkan::Buffer::from_raw_externally_owned(buffer, Box::new(move || drop(kept)));
        Some(Pinned {
            start,
            _memory: held,
            buffer: device.create_buffer_from_hal::<Vulkan>(wrapped, &descriptor),
        })
    }
}

fn own_heap(properties: &vk::PhysicalDeviceMemoryProperties) -> Option<usize> {
    let heaps = properties.memory_heaps_as_slice().iter().enumerate();
    let own = heaps.filter(|(_, heap)| heap.flags.contains(vk::MemoryHeapFlags::DEVICE_LOCAL));
    own.max_by_key(|(_, heap)| heap.size).map(|(nth, _)| nth)
}

/// How much of that the desktop and other programs leave to this one, if the driver says.
pub fn budget(adapter: &Adapter) -> Option<u64> {
    let mut budgets = vk::PhysicalDeviceMemoryBudgetPropertiesEXT::default();
    let mut properties = vk::PhysicalDeviceMemoryProperties2::default().push_next(&mut budgets);
    // SAFETY: the handles are live while `adapter` is, and it has both the query and the extension that is asked about.
    unsafe {
        let own = adapter.as_hal::<Vulkan>()?;
        if !can_ask_about(&own, memory_budget::NAME) {
            return None;
        }
        let instance = own.shared_instance().raw_instance();
        instance.get_physical_device_memory_properties2(own.raw_physical_device(), &mut properties);
    }
    let nth = own_heap(&properties.memory_properties)?;
    Some(budgets.heap_budget[nth])
}

/// The queries that take extensions came with Vulkan 1.1.
fn can_ask_about(adapter: &wgpu::hal::vulkan::Adapter, extension: &std::ffi::CStr) -> bool {
    let abilities = adapter.physical_device_capabilities();
    let version = adapter.shared_instance().instance_api_version().min(abilities.properties().api_version);
    abilities.supports_extension(extension) && version >= vk::API_VERSION_1_1
}

/// Opens a device that can wrap pages if the adapter can, on a queue that cannot draw if it has one. Barriers are
/// cheaper there.
pub fn open(adapter: &Adapter, descriptor: &DeviceDescriptor) -> Option<(Device, Queue)> {
    let DeviceDescriptor { required_features: features, required_limits: limits, memory_hints, .. } =
        descriptor;
    let only_computes = |family: &vk::QueueFamilyProperties| {
        let abilities = family.queue_flags & (vk::QueueFlags::COMPUTE | vk::QueueFlags::GRAPHICS);
        abilities == vk::QueueFlags::COMPUTE && family.timestamp_valid_bits > 0
    };
    let wrapping = can_wrap(adapter).then_some(external_memory_host::NAME);
    // SAFETY: the handles are live while `adapter` is. The features, limits, family and extension are all the
    // adapter's own, and nothing is ever drawn.
    unsafe {
        let own = adapter.as_hal::<Vulkan>()?;
        let instance = own.shared_instance().raw_instance();
        let families = instance.get_physical_device_queue_family_properties(own.raw_physical_device());
        let family = families.iter().position(only_computes).unwrap_or(0) as u32;
        let adjust: Box<CreateDeviceCallback> = Box::new(|arguments| {
            arguments.queue_create_infos[0].queue_family_index = family;
            arguments.extensions.extend(wrapping);
        });
        let opened = own.open_with_callback(*features, limits, memory_hints, Some(adjust)).ok()?;
        drop(own);
        adapter.create_device_from_hal(opened, descriptor).ok()
    }
}

pub fn can_wrap(adapter: &Adapter) -> bool {
    if !matches!(adapter.get_info().device_type, DeviceType::IntegratedGpu | DeviceType::Cpu) {
        return false;
    }
    let mut host = vk::PhysicalDeviceExternalMemoryHostPropertiesEXT::default();
    // SAFETY: the handles are live while `adapter` is, and it has both the query and the extension that is asked about.
    unsafe {
        let Some(own) = adapter.as_hal::<Vulkan>() else { return false };
        let instance = own.shared_instance();
        if can_ask_about(&own, external_memory_host::NAME) {
            let mut properties = vk::PhysicalDeviceProperties2::default().push_next(&mut host);
            instance
                .raw_instance()
                .get_physical_device_properties2(own.raw_physical_device(), &mut properties);
        }
    }
    (1..=page_bytes() as u64).contains(&host.min_imported_host_pointer_alignment)
}

/// Some drivers refuse the pages of a file.
pub fn wrap(device: &Device, pages: Pages) -> Option<Buffer> {
    // SAFETY: the handles are live while `device` is. wgpu calls `release` once nothing uses the buffer and before it
    // closes the device, and the pages' owner lives until then. Kernels only read them.
    unsafe {
        let own = device.as_hal::<Vulkan>()?;
        if !own.enabled_device_extensions().contains(&external_memory_host::NAME) {
            return None;
        }
        let raw = own.raw_device().clone();
        let mut external = vk::ExternalMemoryBufferCreateInfo::default().handle_types(HOST_MEMORY);
        let info = vk::BufferCreateInfo::default()
            .size(pages.bytes as u64)
            .usage(vk::BufferUsageFlags::STORAGE_BUFFER | vk::BufferUsageFlags::TRANSFER_SRC);
        let buffer = raw.create_buffer(&info.push_next(&mut external), None).ok()?;
        let memory = import(&own, &pages, raw.get_buffer_memory_requirements(buffer));
        let is_bound = memory.is_some_and(|memory| raw.bind_buffer_memory(buffer, memory, 0).is_ok());
        drop(own);

        let descriptor = pages.descriptor();
        let owner = pages.owner;
        let release = Box::new(move || {
            raw.destroy_buffer(buffer, None);
            raw.free_memory(memory.unwrap_or_default(), None);
            drop(owner);
        });
        let wrapped = wgpu::hal::vulkan::Buffer::from_raw_externally_owned(buffer, release);
        is_bound.then(|| device.create_buffer_from_hal::<Vulkan>(wrapped, &descriptor))
    }
}

/// # Safety
/// `device` must have the extension, and the pages must outlive the result.
unsafe fn import(
    device: &wgpu::hal::vulkan::Device,
    pages: &Pages,
    needs: vk::MemoryRequirements,
) -> Option<vk::DeviceMemory> {
    let raw = device.raw_device();
    let start = pages.start.as_ptr().cast();
    let extension = external_memory_host::Device::new(device.shared_instance().raw_instance(), raw);
    let mut found = vk::MemoryHostPointerPropertiesEXT::default();
    // SAFETY: the caller vouches for the extension, and `can_wrap` found that a page is aligned well enough.
    unsafe {
        (extension.fp().get_memory_host_pointer_properties_ext)(raw.handle(), HOST_MEMORY, start, &mut found)
            .result()
            .ok()?;
        let types = found.memory_type_bits & needs.memory_type_bits;
        if types == 0 || needs.size > pages.bytes as u64 {
            return None;
        }
        let mut source =
            vk::ImportMemoryHostPointerInfoEXT::default().handle_type(HOST_MEMORY).host_pointer(start);
        let info = vk::MemoryAllocateInfo::default()
            .allocation_size(pages.bytes as u64)
            .memory_type_index(types.trailing_zeros());
        raw.allocate_memory(&info.push_next(&mut source), None).ok()
    }
}
