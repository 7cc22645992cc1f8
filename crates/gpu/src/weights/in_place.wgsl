// Reads a weight in its file's layout. A place's `first` is its row's first byte, and its `lane` the span's first block.
#set file = weight.in_place

fn place_{{ w }}(row: u32, span: u32) -> Place {
    return Place({{ starts }}[{{ file.nth }}] + row * {{ file.row_blocks * file.block_bytes }}u, span * {{ file.span_blocks }}u);
}

// The row's last block stands in for those past its end, whose inputs are zero.
fn address_{{ w }}(at: Place, block: u32, byte: u32) -> u32 {
    #if file.row_blocks % file.span_blocks == 0
    return at.first + (at.lane + block) * {{ file.block_bytes }}u + byte;
    #else
    return at.first + min(at.lane + block, {{ file.row_blocks - 1 }}u) * {{ file.block_bytes }}u + byte;
    #endif
}

// The `nth` word from an address on. Apart from the address, it shows a compiler which loads two words share.
fn whole_word_{{ w }}(address: u32, nth: u32) -> vec4<u32> {
    #if file.unit == 16
    return {{ w }}[address / 16u + nth];
    #else
    let first = address / 4u + 4u * nth;
    let low = vec4({{ w }}[first], {{ w }}[first + 1u], {{ w }}[first + 2u], {{ w }}[first + 3u]);
    #if file.unit >= 4
    return low;
    #else
    let shift = vec4(address % 4u * 8u);
    // In two shifts, since one of 32 bits would move nothing.
    return (low >> shift) | ((vec4(low.yzw, {{ w }}[(address + 15u) / 4u + 4u * nth]) << vec4(1u)) << (31u - shift));
    #endif
    #endif
}

#if file.unit < 16
#set unit_bits = 8 * [file.unit, 4] | min
fn unit_{{ w }}(address: u32) -> u32 { return extractBits({{ w }}[address / 4u], address % 4u * 8u, {{ unit_bits }}u); }
#endif

// A word whose bytes lie apart.
#macro gathered(fours)
vec4(
    #for i in range(4)
    #for load in fours[i] or []
    (unit_{{ w }}(address_{{ w }}(at, {{ load.block }}u, {{ load.byte }}u)) << {{ 8 * file.unit * loop.index0 }}u) |
    #endfor
    0u,
    #endfor
)
#endmacro

fn word_{{ w }}(at: Place, nth: u32) -> vec4<u32> {
    #for stretch in file.stretches
    {{ "" if loop.last else "if nth < " ~ stretch.end ~ "u" }} {
        #if stretch.units
        return {{ gathered(stretch.units) }};
        #else
        let own = nth - {{ stretch.first }}u;
        let each = {{ stretch.each }}u;
        #if stretch.each == stretch.end - stretch.first
        return whole_word_{{ w }}(address_{{ w }}(at, {{ stretch.block }}u, {{ stretch.byte }}u), own);
        #else
        return whole_word_{{ w }}(address_{{ w }}(at, {{ stretch.block }}u + own / each, {{ stretch.byte }}u), own % each);
        #endif
        #endif
    }
    #endfor
}

fn rest_{{ w }}(at: Place) -> vec4<u32> { return {{ gathered(file.rest) }}; }
