// Decodes a run of weights to f16, for the kernels that use matrix units.

struct Halves { first: vec4<u32>, second: vec4<u32> }

// Writes a run from the `nth` value of `tiles` on.
fn put_halves(nth: u32, halves: Halves) {
    #for four in ["first.xy", "first.zw", "second.xy", "second.zw"]
    put_tiles(nth + {{ 4 * loop.index0 }}u, bitcast<vec4<f16>>(halves.{{ four }}));
    #endfor
}

// In f16, 0x6400 plus a byte is 1024 plus that byte, which is cheaper than a conversion.
fn scaled(codes: u32, scale: vec2<f16>, offset: vec2<f16>) -> vec2<u32> {
    let even = bitcast<vec2<f16>>((codes & 0x00ff00ffu) ^ 0x64806480u) - 1152.0h;
    let odd = bitcast<vec2<f16>>(((codes >> 8u) & 0x00ff00ffu) ^ 0x64806480u) - 1152.0h;
    return vec2(bitcast<u32>(fma(even, scale, offset)), bitcast<u32>(fma(odd, scale, offset)));
}

// Each four values are in the order 0, 2, 1, 3, as the operand's are.
#for weight in weights
#set w = weight.name
fn halves_{{ w }}(fetched: Fetched_{{ w }}, run: u32) -> Halves {
    let decoded = decode_{{ w }}(fetched, run);
    #if not weight.is_float
    let scale = vec2(f16(decoded.scale));
    let offset = vec2(f16(-decoded.offset));
    #endif
    #for i in range(4)
    #if weight.is_float
    let four_{{ i }} = vec2(pack2x16float(decoded[{{ i }}].xz), pack2x16float(decoded[{{ i }}].yw));
    #else
    let four_{{ i }} = scaled(decoded.codes[{{ i }}], scale, offset);
    #endif
    #endfor
    return Halves(vec4(four_0, four_1), vec4(four_2, four_3));
}
#endfor
