// Max pooling and depthwise convolution. A thread makes one element, and a warp neighbouring channels.
// Gradients are gathered by the pixel that receives them, so they need no atomics.
#include "math.cuh"

// How a window moves along one axis. The arithmetic wraps, so a pixel before the first is past the last.
struct Slide {
    Divisor len, positions, stride;
    u32 taps, dilation, overhang;

    INLINE u32 pixel(u32 position, u32 tap) const { return position * u32(stride.value) + tap * dilation - overhang; }
    INLINE bool has(u32 pixel) const { return pixel < u32(len.value); }

    // The pixels that an undilated window covers, and the positions at which it covers a pixel.
    INLINE u32 first_pixel(u32 position) const { return has(pixel(position, 0)) ? pixel(position, 0) : 0; }
    INLINE u32 end_pixel(u32 position) const { return lesser(pixel(position, taps), u32(len.value)); }
    INLINE u32 first_over(u32 pixel) const { return pixel + overhang < taps ? 0 : stride.divide(pixel + overhang - taps) + 1; }
    INLINE u32 end_over(u32 pixel) const { return lesser(stride.divide(pixel + overhang) + 1, u32(positions.value)); }

    // Whether the window has `tap` on `pixel` at some position, and that position.
    INLINE bool places(u32 pixel, u32 tap, u32& position) const {
        if (pixel + overhang < tap * dilation) return false;
        position = pixel + overhang - tap * dilation;
        return stride.split(position) == 0 && position < u32(positions.value);
    }
};

struct Element {
    u32 image, y, x, channel;
};

struct WindowArgs {
    const void *first, *second;
    void* output;
    Slide down, across;
    Divisor channels;
    u32 len, first_dtype, second_dtype, output_dtype;

    INLINE Element element(u32 at, const Divisor& height, const Divisor& width) const {
        const u32 channel = channels.split(at), x = width.split(at), y = height.split(at);
        return {at, y, x, channel};
    }
    INLINE Element in_images(u32 at) const { return element(at, down.len, across.len); }
    INLINE Element in_result(u32 at) const { return element(at, down.positions, across.positions); }

    INLINE u32 image_at(Element e, u32 y, u32 x) const {
        return ((e.image * u32(down.len.value) + y) * u32(across.len.value) + x) * u32(channels.value) + e.channel;
    }
    INLINE u32 result_at(Element e, u32 y, u32 x) const {
        return ((e.image * u32(down.positions.value) + y) * u32(across.positions.value) + x) * u32(channels.value) + e.channel;
    }
    INLINE u32 tap_at(Element e, u32 y, u32 x) const { return (y * across.taps + x) * u32(channels.value) + e.channel; }
};

// An element of float32 or bfloat16.
INLINE float read(const void* data, u32 dtype, u32 at) {
    return dtype == F32 ? __ldg(static_cast<const float*>(data) + at) : BFloat{__ldg(static_cast<const u16*>(data) + at)};
}

KERNEL(max_pool, THREADS, 4, WindowArgs) {
    const u32 at = u32(thread_position());
    if (at >= a.len) return;
    const Element e = a.in_result(at);
    float largest = -infinity();
    for (u32 y = a.down.first_pixel(e.y); y < a.down.end_pixel(e.y); y++) {
        for (u32 x = a.across.first_pixel(e.x); x < a.across.end_pixel(e.x); x++) {
            largest = maximum(largest, read(a.first, a.first_dtype, a.image_at(e, y, x)));
        }
    }
    store_float(a.output, a.output_dtype, at, largest);
}

// Whether pixel `e`, whose value is `value`, is the first largest of the window at a position.
INLINE bool wins(const WindowArgs& a, Element e, float value, u32 down, u32 across) {
    for (u32 y = a.down.first_pixel(down); y < a.down.end_pixel(down); y++) {
        for (u32 x = a.across.first_pixel(across); x < a.across.end_pixel(across); x++) {
            const float other = read(a.first, a.first_dtype, a.image_at(e, y, x));
            if (!(y < e.y || (y == e.y && x < e.x) ? other < value : other <= value)) return false;
        }
    }
    return true;
}

// Its operands are the images and the result's gradient.
KERNEL(max_pool_gradient, THREADS, 4, WindowArgs) {
    const u32 at = u32(thread_position());
    if (at >= a.len) return;
    const Element e = a.in_images(at);
    const float value = read(a.first, a.first_dtype, at);
    float total = 0.0f;
    for (u32 y = a.down.first_over(e.y); y < a.down.end_over(e.y); y++) {
        for (u32 x = a.across.first_over(e.x); x < a.across.end_over(e.x); x++) {
            if (wins(a, e, value, y, x)) total += read(a.second, a.second_dtype, a.result_at(e, y, x));
        }
    }
    store_float(a.output, a.output_dtype, at, total);
}

// Its operands are the images and the kernel.
KERNEL(depthwise, THREADS, 4, WindowArgs) {
    const u32 at = u32(thread_position());
    if (at >= a.len) return;
    const Element e = a.in_result(at);
    float total = 0.0f;
    for (u32 i = 0; i < a.down.taps; i++) {
        for (u32 j = 0; j < a.across.taps; j++) {
            const u32 y = a.down.pixel(e.y, i), x = a.across.pixel(e.x, j);
            if (!a.down.has(y) || !a.across.has(x)) continue;
            total = fmaf(read(a.first, F32, a.image_at(e, y, x)), read(a.second, F32, a.tap_at(e, i, j)), total);
        }
    }
    static_cast<float*>(a.output)[at] = total;
}

// Its operands are the kernel and the result's gradient.
KERNEL(depthwise_input_gradient, THREADS, 4, WindowArgs) {
    const u32 at = u32(thread_position());
    if (at >= a.len) return;
    const Element e = a.in_images(at);
    float total = 0.0f;
    for (u32 i = 0, y; i < a.down.taps; i++) {
        if (!a.down.places(e.y, i, y)) continue;
        for (u32 j = 0, x; j < a.across.taps; j++) {
            if (!a.across.places(e.x, j, x)) continue;
            total = fmaf(read(a.first, F32, a.tap_at(e, i, j)), read(a.second, F32, a.result_at(e, y, x)), total);
        }
    }
    static_cast<float*>(a.output)[at] = total;
}

struct KernelGradientArgs {
    // Its operands are the images and the result's gradient, and its output is [parts, taps, channels].
    WindowArgs window;
    Divisor channel_tiles, taps_across, taps_down;
    u32 positions, part_positions, width;
};

// A block sums one tap of `width` channels over one part of the positions.
KERNEL(depthwise_kernel_gradient, THREADS, 4, KernelGradientArgs) {
    const WindowArgs& w = a.window;
    u32 part = blockIdx.x;
    const u32 channel = a.channel_tiles.split(part) * a.width + (threadIdx.x & (a.width - 1));
    const u32 j = a.taps_across.split(part), i = a.taps_down.split(part), channels = u32(w.channels.value);
    const u32 end = channel < channels ? lesser(a.positions, (part + 1) * a.part_positions) : 0;
    float total = 0.0f;
#pragma unroll 4
    for (u32 position = part * a.part_positions + threadIdx.x / a.width; position < end; position += THREADS / a.width) {
        const u32 at = position * channels + channel;
        const Element e = w.in_result(at);
        const u32 y = w.down.pixel(e.y, i), x = w.across.pixel(e.x, j);
        if (w.down.has(y) && w.across.has(x)) total = fmaf(read(w.first, F32, w.image_at(e, y, x)), read(w.second, F32, at), total);
    }
    total = sum_across(total, a.width, THREADS);
    if (threadIdx.x < a.width && channel < channels) {
        static_cast<float*>(w.output)[part * w.len + w.tap_at({0, 0, 0, channel}, i, j)] = total;
    }
}
