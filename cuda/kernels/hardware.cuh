// All that the kernels ask of the hardware beyond plain CUDA C++. The tests' stand-in driver has its own.
#pragma once

// Every kernel takes one structure, `a`. `blocks` is how many should fit on a multiprocessor at once.
#define KERNEL(name, threads, blocks, ...) \
    extern "C" __global__ void __launch_bounds__(threads, blocks) name(const __VA_ARGS__ a)
#define INLINE __device__ __forceinline__
#define PIECE extern "C" __device__

// The block's dynamic shared memory, from a byte offset on.
template <class T> INLINE T* shared_at(unsigned offset) {
    extern __shared__ __align__(16) unsigned char dynamic_shared[];
    return reinterpret_cast<T*>(dynamic_shared + offset);
}

// The block's number, read anew, so that nothing which follows from it need be kept in a register until now.
INLINE unsigned block_again() {
    unsigned block;
    asm volatile("mov.u32 %0, %%ctaid.x;" : "=r"(block));
    return block;
}

// Hands over the results at `count` positions that are `step` apart, at most four. When the kernel is loaded,
// ../src/ptx/fusion.rs replaces this comment by a fusion that computes from them and stores.
INLINE void run_epilogue(unsigned position, unsigned count, unsigned step, float4 results) {
    asm volatile("// epilogue %0 %1 %2 %3 %4 %5 %6"
                 :
                 : "r"(position), "r"(count), "r"(step), "f"(results.x), "f"(results.y), "f"(results.z),
                   "f"(results.w));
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
// Starts to fill 16 bytes of shared memory from global memory, or with zeros unless the source `exists`.
INLINE void start_copy(void* to, const void* from, bool exists) {
    asm volatile("cp.async.cg.shared.global [%0], [%1], 16, %2;"
                 :
                 : "r"(static_cast<unsigned>(__cvta_generic_to_shared(to))), "l"(from), "r"(exists ? 16 : 0)
                 : "memory");
}

// Makes a group of the copies that this thread has started since the last.
INLINE void commit_copies() { asm volatile("cp.async.commit_group;" ::: "memory"); }

// Waits for all of this thread's groups but the latest PENDING.
template <unsigned PENDING> INLINE void wait_for_copies() {
    asm volatile("cp.async.wait_group %0;" : : "n"(PENDING) : "memory");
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
