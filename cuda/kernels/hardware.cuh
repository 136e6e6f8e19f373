// All that the kernels ask of the hardware beyond plain CUDA C++. The tests' stand-in driver has its own.
#pragma once

// Every kernel takes one structure, `a`. `blocks` is how many should fit on a multiprocessor at once.
#define KERNEL(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __VA_ARGS__ a)
#define INLINE __device__ __forceinline__
#define OUT_OF_LINE static __device__ __noinline__

// The block's dynamic shared memory, from a byte offset on.
template <class T> INLINE T* shared_at(unsigned offset) {
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    return reinterpret_cast<T*>(dynamic_shared + offset);
}

// An address in global memory, which the compiler could not know from a plain number.
template <class T> INLINE T* global_at(unsigned long long address) {
    T* pointer = reinterpret_cast<T*>(address);
    __builtin_assume(__isGlobal(pointer));
    return pointer;
}

INLINE float widen_half(unsigned short bits) {
    float value;
    asm("cvt.f32.f16 %0, %1;" : "=f"(value) : "h"(bits));
    return value;
}

INLINE unsigned short narrow_to_half(float value) {
    unsigned short bits;
    asm("cvt.rn.f16.f32 %0, %1;" : "=h"(bits) : "f"(value));
    return bits;
}

#if __CUDA_ARCH__ >= 800
INLINE unsigned pack_bfloat16(float low, float high) {
    unsigned pair;
    asm("cvt.rn.bf16x2.f32 %0, %1, %2;" : "=r"(pair) : "f"(high), "f"(low));
    return pair;
}

// Four 8x8 matrices of 16-bit values. Lanes 8i to 8i + 7 each name a row of matrix i.
template <bool TRANSPOSED> INLINE void load_matrices(unsigned (&to)[4], const unsigned short* row) {
    unsigned address = static_cast<unsigned>(__cvta_generic_to_shared(row));
    if (TRANSPOSED) {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.trans.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    } else {
        asm volatile("ldmatrix.sync.aligned.m8n8.x4.shared.b16 {%0, %1, %2, %3}, [%4];"
                     : "=r"(to[0]), "=r"(to[1]), "=r"(to[2]), "=r"(to[3]) : "r"(address) : "memory");
    }
}

// Adds the product of a 16x16 and a 16x8 bfloat16 matrix, each spread over the warp, to float32 sums.
INLINE void multiply_matrices(float (&sums)[4], const unsigned (&a)[4], unsigned b0, unsigned b1) {
    asm volatile("mma.sync.aligned.m16n8k16.row.col.f32.bf16.bf16.f32 "
                 "{%0, %1, %2, %3}, {%4, %5, %6, %7}, {%8, %9}, {%0, %1, %2, %3};"
                 : "+f"(sums[0]), "+f"(sums[1]), "+f"(sums[2]), "+f"(sums[3])
                 : "r"(a[0]), "r"(a[1]), "r"(a[2]), "r"(a[3]), "r"(b0), "r"(b1));
}
#endif
