// Decodes a run of weights to f16, for the kernels that use matrix units.

struct Halves { first: vec4<u32>, second: vec4<u32> }

// Writes eight values from the `nth` of `tiles` on.
fn put_eight(nth: u32, eight: vec4<u32>) {
    put_tiles(nth, bitcast<vec4<f16>>(eight.xy));
    put_tiles(nth + 4u, bitcast<vec4<f16>>(eight.zw));
}

fn put_halves(nth: u32, halves: Halves) {
    put_eight(nth, halves.first);
    put_eight(nth + 8u, halves.second);
}

// In f16, 0x6400 plus a byte is 1024 plus that byte, which is cheaper than a conversion.
fn scaled(codes: u32, scale: vec2<f16>, offset: vec2<f16>) -> vec2<u32> {
    let even = bitcast<vec2<f16>>((codes & 0x00ff00ffu) ^ 0x64806480u) - 1152.0h;
    let odd = bitcast<vec2<f16>>(((codes >> 8u) & 0x00ff00ffu) ^ 0x64806480u) - 1152.0h;
    return vec2(bitcast<u32>(fma(even, scale, offset)), bitcast<u32>(fma(odd, scale, offset)));
}

// Each four values are in the order 0, 2, 1, 3, as the operand's are.
fn interleaved(eight: vec4<u32>) -> vec4<u32> {
    let even = (eight.xz & vec2(0xffffu)) | (eight.yw << vec2(16u));
    let odd = (eight.xz >> vec2(16u)) | (eight.yw & vec2(0xffff0000u));
    return vec4(even.x, odd.x, even.y, odd.y);
}

#for weight in weights
#set w = weight.name
fn halves_{{ w }}(fetched: Fetched_{{ w }}, run: u32) -> Halves {
    #if weight.ty == "f16"
    return Halves(interleaved(fetched.a), interleaved(fetched.b));
    #else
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
    #endif
}
#endfor
