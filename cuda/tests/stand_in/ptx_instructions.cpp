// What each instruction does, after the PTX manual. Those that no kernel uses are refused.
#include <immintrin.h>

#include <algorithm>
#include <cmath>
#include <cstring>
#include <limits>

#include "ptx.h"

namespace ptx {
namespace {

using u16 = uint16_t;
using u32 = uint32_t;
using u64 = uint64_t;

template <class T> T as(u64 bits) {
    if constexpr (std::is_same_v<T, float>) return __builtin_bit_cast(float, u32(bits));
    else if constexpr (std::is_same_v<T, double>) return __builtin_bit_cast(double, bits);
    else return T(bits);
}

template <class T> u64 bits_of(T value) {
    if constexpr (std::is_same_v<T, float>) return __builtin_bit_cast(u32, value);
    else if constexpr (std::is_same_v<T, double>) return __builtin_bit_cast(u64, value);
    else return u64(value);
}

template <class Body> void for_lanes(u32 lanes, Body body) {
    if (lanes == ALL_LANES) {
#pragma GCC ivdep
        for (unsigned lane = 0; lane < WARP; lane++) body(lane);
        return;
    }
    for (; lanes; lanes &= lanes - 1) body(__builtin_ctz(lanes));
}

[[noreturn]] void refuse(const Instruction& i) { die("this PTX is not emulated: %s", i.text.c_str()); }

bool has(const Instruction& i, const char* suffix) { return std::count(i.opcode.begin(), i.opcode.end(), suffix); }

template <class... Types, class Function, size_t... INDEX>
Action mapping(const Instruction& i, Function function, std::index_sequence<INDEX...>) {
    if (i.operands.size() != 1 + sizeof...(Types)) refuse(i);
    const std::array<int, 1 + sizeof...(Types)> operands = {i.operands[0], i.operands[1 + INDEX]...};
    return [=](Warp& warp, u32 lanes) {
        u64* to = warp.registers[operands[0]].lanes;
        const u64* from[] = {warp.registers[operands[1 + INDEX]].lanes...};
        for_lanes(lanes, [&](unsigned lane) { to[lane] = bits_of(function(as<Types>(from[INDEX][lane])...)); });
    };
}

// The first operand becomes `function` of the others, which have these types.
template <class... Types, class Function> Action map(const Instruction& i, Function function) {
    return mapping<Types...>(i, function, std::index_sequence_for<Types...>());
}

// Calls `body` with a value of the type that PTX calls `name`.
template <class Body> Action with_type(const Instruction& i, const std::string& name, Body body) {
    if (name == "f32") return body(float());
    if (name == "f64") return body(double());
    if (name == "s16") return body(int16_t());
    if (name == "s32") return body(int32_t());
    if (name == "s64") return body(int64_t());
    if (name == "u16" || name == "b16") return body(u16());
    if (name == "u32" || name == "b32") return body(u32());
    if (name == "u64" || name == "b64") return body(u64());
    refuse(i);
}

template <class T> Action float_arithmetic(const Instruction& i) {
    const std::string& name = i.opcode[0];
    if (name == "add") return map<T, T>(i, [](T a, T b) { return a + b; });
    if (name == "sub") return map<T, T>(i, [](T a, T b) { return a - b; });
    if (name == "mul") return map<T, T>(i, [](T a, T b) { return a * b; });
    if (name == "div") return map<T, T>(i, [](T a, T b) { return a / b; });
    if (name == "fma") return map<T, T, T>(i, [](T a, T b, T c) { return std::fma(a, b, c); });
    if (name == "min") return map<T, T>(i, [](T a, T b) { return std::fmin(a, b); });
    if (name == "max") return map<T, T>(i, [](T a, T b) { return std::fmax(a, b); });
    if (name == "neg") return map<T>(i, [](T a) { return -a; });
    if (name == "abs") return map<T>(i, [](T a) { return std::fabs(a); });
    if (name == "rcp") return map<T>(i, [](T a) { return 1 / a; });
    if (name == "sqrt") return map<T>(i, [](T a) { return std::sqrt(a); });
    if (name == "ex2") return map<T>(i, [](T a) { return std::exp2(a); });
    refuse(i);
}

template <class T> Action integer_arithmetic(const Instruction& i) {
    using Wide = std::conditional_t<std::is_signed_v<T>, __int128, unsigned __int128>;
    static constexpr u32 BITS = 8 * sizeof(T);
    const std::string& name = i.opcode[0];
    // Sums and low products are the same bits with or without a sign, and wrap.
    if (name == "add") return map<T, T>(i, [](T a, T b) { return T(u64(a) + u64(b)); });
    if (name == "sub") return map<T, T>(i, [](T a, T b) { return T(u64(a) - u64(b)); });
    if (name == "mul" && has(i, "lo")) return map<T, T>(i, [](T a, T b) { return T(u64(a) * u64(b)); });
    if (name == "mul" && has(i, "hi")) return map<T, T>(i, [](T a, T b) { return T(Wide(a) * b >> BITS); });
    if (name == "mul" && has(i, "wide")) return map<T, T>(i, [](T a, T b) { return u64(a) * u64(b); });
    if (name == "mad" && has(i, "lo")) return map<T, T, T>(i, [](T a, T b, T c) { return T(u64(a) * u64(b) + u64(c)); });
    if (name == "mad" && has(i, "wide")) return map<T, T, u64>(i, [](T a, T b, u64 c) { return u64(a) * u64(b) + c; });
    if (name == "div") return map<T, T>(i, [](T a, T b) { return b ? T(Wide(a) / b) : T(-1); });
    if (name == "rem") return map<T, T>(i, [](T a, T b) { return b ? T(Wide(a) % b) : T(-1); });
    if (name == "min") return map<T, T>(i, [](T a, T b) { return std::min(a, b); });
    if (name == "max") return map<T, T>(i, [](T a, T b) { return std::max(a, b); });
    if (name == "neg") return map<T>(i, [](T a) { return T(-u64(a)); });
    if (name == "abs") return map<T>(i, [](T a) { return a > 0 ? a : T(-u64(a)); });
    if (name == "not") return map<T>(i, [](T a) { return T(~a); });
    if (name == "and") return map<T, T>(i, [](T a, T b) { return T(a & b); });
    if (name == "or") return map<T, T>(i, [](T a, T b) { return T(a | b); });
    if (name == "xor") return map<T, T>(i, [](T a, T b) { return T(a ^ b); });
    if (name == "shl") return map<T, u32>(i, [](T a, u32 by) { return by < BITS ? T(u64(a) << by) : T(0); });
    if (name == "shr") return map<T, u32>(i, [](T a, u32 by) { return T(Wide(a) >> std::min(by, BITS)); });
    auto field = [](u32 start, u32 len) { return start < BITS ? ((Wide(1) << std::min(len, BITS)) - 1) << start : 0; };
    if (name == "bfe" && !std::is_signed_v<T>) {
        return map<T, u32, u32>(i, [=](T a, u32 start, u32 len) { return T((a & field(start, len)) >> start % BITS); });
    }
    if (name == "bfi") {
        return map<T, T, u32, u32>(i, [=](T a, T b, u32 start, u32 len) {
            return T((b & ~field(start, len)) | (Wide(a) << start % BITS & field(start, len)));
        });
    }
    refuse(i);
}

Action logic(const Instruction& i) {
    const std::string& name = i.opcode[0];
    if (name == "mov") return map<bool>(i, [](bool a) { return a; });
    if (name == "not") return map<bool>(i, [](bool a) { return !a; });
    if (name == "and") return map<bool, bool>(i, [](bool a, bool b) { return a && b; });
    if (name == "or") return map<bool, bool>(i, [](bool a, bool b) { return a || b; });
    if (name == "xor") return map<bool, bool>(i, [](bool a, bool b) { return a != b; });
    refuse(i);
}

template <class T> Action comparison(const Instruction& i) {
    enum { LESS = 1, EQUAL = 2, GREATER = 4, UNORDERED = 8 };
    static const std::map<std::string, int> OUTCOMES = {
        {"lt", LESS}, {"le", LESS | EQUAL}, {"eq", EQUAL}, {"ne", LESS | GREATER}, {"ge", GREATER | EQUAL}, {"gt", GREATER},
        {"num", LESS | EQUAL | GREATER}, {"nan", UNORDERED},
    };
    std::string name = i.opcode[1];
    const bool is_unordered = name.back() == 'u';
    if (is_unordered) name.pop_back();
    if (!OUTCOMES.count(name) || i.opcode.size() != 3) refuse(i);
    const int wanted = OUTCOMES.at(name) | (is_unordered ? UNORDERED : 0);
    return map<T, T>(i, [=](T a, T b) { return (wanted & (a < b ? LESS : a == b ? EQUAL : a > b ? GREATER : UNORDERED)) != 0; });
}

template <class To, class From> Action conversion(const Instruction& i) {
    if constexpr (std::is_floating_point_v<From>) {
        if (has(i, "rzi") || has(i, "rni") || has(i, "rmi")) {
            const char mode = i.opcode[1][1];
            return map<From>(i, [=](From x) -> To {
                x = mode == 'z' ? std::trunc(x) : mode == 'n' ? std::nearbyint(x) : std::floor(x);
                if constexpr (std::is_integral_v<To>) {
                    using Limits = std::numeric_limits<To>;
                    if (x != x) return sizeof(From) == 8 || sizeof(To) == 8 ? To(u64(1) << (8 * sizeof(To) - 1)) : 0;
                    if (x >= From(Limits::max())) return Limits::max();
                    if (x <= From(Limits::min())) return Limits::min();
                }
                return To(x);
            });
        }
    }
    if (i.opcode.size() != 3u + has(i, "rn")) refuse(i);
    return map<From>(i, [](From x) { return To(x); });
}

Action convert(const Instruction& i) {
    const std::string &to = i.opcode[i.opcode.size() - 2], &from = i.opcode.back();
    if (to == "f32" && from == "f16") return map<u16>(i, [](u16 bits) { return _cvtsh_ss(bits); });
    if (to == "f16" && from == "f32" && has(i, "rn")) {
        return map<float>(i, [](float x) { return u16(_cvtss_sh(x, _MM_FROUND_TO_NEAREST_INT)); });
    }
    return with_type(i, to, [&](auto target) {
        return with_type(i, from, [&](auto source) { return conversion<decltype(target), decltype(source)>(i); });
    });
}

// With braces it packs two halves into a register, or unpacks them.
Action move(const Instruction& i) {
    if (i.operands.size() == 2) return map<u64>(i, [](u64 bits) { return bits; });
    const unsigned half = std::stoi(i.opcode[1].substr(1)) / 2;
    const u64 low = (u64(1) << half) - 1;
    if (i.operands.size() != 3) refuse(i);
    if (i.text.find('{') > i.text.find(',')) return map<u64, u64>(i, [=](u64 a, u64 b) { return (a & low) | (b & low) << half; });
    return [=, o = i.operands](Warp& warp, u32 lanes) {
        for_lanes(lanes, [&](unsigned lane) {
            const u64 whole = warp.registers[o[2]][lane];
            warp.registers[o[0]][lane] = whole & low;
            warp.registers[o[1]][lane] = whole >> half & low;
        });
    };
}

Space space_of(const Instruction& i) {
    return has(i, "shared") ? Space::SHARED : has(i, "local") ? Space::LOCAL : has(i, "param") ? Space::PARAM : Space::GLOBAL;
}

template <class T> Action access(const Instruction& i) {
    const bool writes = i.opcode[0] == "st";
    const unsigned count = has(i, "v4") ? 4 : has(i, "v2") ? 2 : 1;
    if (i.operands.size() != count + 1) refuse(i);
    return [=, o = i.operands, offset = i.offsets.at(0), space = space_of(i)](Warp& warp, u32 lanes) {
        const u64* addresses = warp.registers[o[writes ? 0 : count]].lanes;
        for (; lanes; lanes &= lanes - 1) {
            const unsigned lane = __builtin_ctz(lanes);
            T* place = reinterpret_cast<T*>(warp.locate(space, addresses[lane] + offset, count * sizeof(T), lane, writes));
            for (unsigned element = 0; element < count; element++) {
                u64& held = warp.registers[o[writes + element]][lane];
                writes ? void(place[element] = T(held)) : void(held = u64(place[element]));
            }
        }
    };
}

Action load_or_store(const Instruction& i) {
    const std::string& type = i.opcode.back();
    if (type == "u8" || type == "b8") return access<uint8_t>(i);
    // A float is only moved, so it goes as its bits.
    return with_type(i, type[0] == 'f' ? "b" + type.substr(1) : type, [&](auto value) { return access<decltype(value)>(i); });
}

template <class T> Action atomic(const Instruction& i) {
    const bool is_swap = has(i, "cas");
    if (!is_swap && !has(i, "max")) refuse(i);
    return [=, o = i.operands, offset = i.offsets.at(0)](Warp& warp, u32 lanes) {
        for (; lanes; lanes &= lanes - 1) {
            const unsigned lane = __builtin_ctz(lanes);
            auto operand = [&](unsigned index) -> u64& { return warp.registers[o[index]][lane]; };
            T& place = *reinterpret_cast<T*>(warp.locate(Space::GLOBAL, operand(1) + offset, sizeof(T), lane, true));
            const T old = place;
            place = !is_swap ? std::max(old, T(operand(2))) : old == T(operand(2)) ? T(operand(3)) : old;
            operand(0) = old;
        }
    };
}

// The operands are the result, whether its lane existed, the value, the lane or distance, its limit, and the mask.
Action shuffle(const Instruction& i) {
    const bool is_butterfly = has(i, "bfly");
    if (i.operands.size() != 6 || !(is_butterfly || has(i, "idx"))) refuse(i);
    return [=, o = i.operands](Warp& warp, u32) {
        Register values = warp.registers[o[2]];
        for (unsigned lane = 0; lane < WARP; lane++) {
            const u32 which = warp.registers[o[3]][lane];
            if (which >= WARP || warp.registers[o[4]][lane] != WARP - 1 || u32(warp.registers[o[5]][lane]) != ALL_LANES) {
                die("a shuffle is not of one whole warp");
            }
            warp.registers[o[0]][lane] = values[is_butterfly ? lane ^ which : which];
            warp.registers[o[1]][lane] = true;
        }
    };
}

// In this and the next, a lane is thread `lane % 4` of group `lane / 4`.
Action load_matrices(const Instruction& i) {
    if (!has(i, "x4")) refuse(i);
    return [o = i.operands, offset = i.offsets.at(0), is_transposed = has(i, "trans")](Warp& warp, u32) {
        const u16* rows[WARP];
        for (unsigned lane = 0; lane < WARP; lane++) {
            rows[lane] = reinterpret_cast<u16*>(warp.locate(Space::SHARED, warp.registers[o[4]][lane] + offset, 16, lane, false));
        }
        for (unsigned matrix = 0; matrix < 4; matrix++) {
            for (unsigned lane = 0; lane < WARP; lane++) {
                const unsigned group = lane / 4, pair = lane % 4 * 2;
                auto element = [&](unsigned k) -> u32 { return is_transposed ? rows[8 * matrix + k][group] : rows[8 * matrix + group][k]; };
                warp.registers[o[matrix]][lane] = element(pair) | element(pair + 1) << 16;
            }
        }
    };
}

// The operands are four sums, four registers of A, two of B, and the four sums so far.
Action multiply_matrices(const Instruction& i) {
    if (!has(i, "m16n8k16") || !has(i, "bf16")) refuse(i);
    return [o = i.operands](Warp& warp, u32) {
        float a[16][16], b[8][16];
        for (unsigned lane = 0; lane < WARP; lane++) {
            auto unpack = [&](unsigned operand, float* to) {
                const u32 pair = warp.registers[o[operand]][lane];
                to[lane % 4 * 2] = as<float>(pair << 16);
                to[lane % 4 * 2 + 1] = as<float>(pair & 0xffff0000);
            };
            for (unsigned part = 0; part < 4; part++) unpack(4 + part, &a[lane / 4 + part % 2 * 8][part / 2 * 8]);
            for (unsigned part = 0; part < 2; part++) unpack(8 + part, &b[lane / 4][part * 8]);
        }
        for (unsigned part = 0; part < 4; part++) {
            for (unsigned lane = 0; lane < WARP; lane++) {
                float sum = as<float>(warp.registers[o[10 + part]][lane]);
                for (unsigned k = 0; k < 16; k++) sum = fmaf(a[lane / 4 + part / 2 * 8][k], b[lane % 4 * 2 + part % 2][k], sum);
                warp.registers[o[part]][lane] = bits_of(sum);
            }
        }
    };
}

// A copy lands as late as it may, and until then its target holds NaN.
Action asynchronous_copy(const Instruction& i) {
    const bool commits = has(i, "commit_group"), waits = has(i, "wait_group");
    return [=, o = i.operands, offsets = i.offsets](Warp& warp, u32 lanes) {
        for (; lanes; lanes &= lanes - 1) {
            const unsigned lane = __builtin_ctz(lanes);
            auto operand = [&](unsigned index) { return warp.registers[o.at(index)][lane]; };
            auto& groups = warp.copies[lane];
            if (groups.empty()) groups.emplace_back();
            if (commits) {
                groups.emplace_back();
            } else if (waits) {
                for (; groups.size() > operand(0) + 1; groups.pop_front()) {
                    for (const auto& land : groups.front()) land();
                }
            } else {
                const u64 target = operand(0) + offsets.at(0);
                const u32 bytes = operand(2), read = operand(3);
                const unsigned char* from = read ? warp.locate(Space::GLOBAL, operand(1) + offsets.at(1), read, lane, false) : nullptr;
                memset(warp.locate(Space::SHARED, target, bytes, lane, true), 0xff, bytes);
                groups.back().push_back([=, &warp] {
                    unsigned char* to = warp.locate(Space::SHARED, target, bytes, lane, true);
                    std::fill(std::copy_n(from, read, to), to + bytes, 0);
                });
            }
        }
    };
}

Action action_of(const Instruction& i) {
    const std::string &name = i.opcode[0], &type = i.opcode.back();
    if (type == "pred") return logic(i);
    if (name == "mov" || name == "cvta") return move(i);
    if (name == "selp") return map<u64, u64, bool>(i, [](u64 a, u64 b, bool is_first) { return is_first ? a : b; });
    if (name == "ld" || name == "st") return load_or_store(i);
    if (name == "atom") return type.back() == '4' ? atomic<u64>(i) : atomic<u32>(i);
    if (name == "cvt") return convert(i);
    if (name == "cp") return asynchronous_copy(i);
    if (name == "shfl") return shuffle(i);
    if (name == "ldmatrix") return load_matrices(i);
    if (name == "mma") return multiply_matrices(i);
    return with_type(i, type, [&](auto value) {
        using T = decltype(value);
        if (name == "setp") return comparison<T>(i);
        if constexpr (std::is_floating_point_v<T>) {
            if (has(i, "rz") || has(i, "rm") || has(i, "rp") || has(i, "sat")) refuse(i);
            return float_arithmetic<T>(i);
        } else {
            return integer_arithmetic<T>(i);
        }
    });
}

}  // namespace

void decode(Instruction& i) {
    const std::string& name = i.opcode[0];
    i.flow = name == "bra" ? Flow::BRANCH : name == "ret" ? Flow::EXIT : name == "bar" ? Flow::BARRIER : Flow::PLAIN;
    if (i.flow != Flow::PLAIN) return;
    if (has(i, "sync")) i.flow = Flow::WHOLE_WARP;
    i.action = action_of(i);
}

}  // namespace ptx
