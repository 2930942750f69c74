// Every format, for a kernel that learns at run time which it has.
#pragma once

#define COMMON_TABLE_BYTES (8 << 10)
#include "weights/kernels.cuh"

// Their own kernels stay in their own modules.
#pragma push_macro("KERNEL")
#pragma push_macro("CONSTANT")
#undef KERNEL
#undef CONSTANT
#define KERNEL(...)
#define CONSTANT(...)
#include "formats/f16.cu"
#include "formats/iq1_m.cu"
#include "formats/iq1_s.cu"
#include "formats/iq2_s.cu"
#include "formats/iq2_xs.cu"
#include "formats/iq2_xxs.cu"
#include "formats/iq3_s.cu"
#include "formats/iq3_xxs.cu"
#include "formats/iq4_nl.cu"
#include "formats/iq4_xs.cu"
#include "formats/mxfp4.cu"
#include "formats/q2_k.cu"
#include "formats/q3_k.cu"
#include "formats/q4_0.cu"
#include "formats/q4_1.cu"
#include "formats/q4_k.cu"
#include "formats/q5_0.cu"
#include "formats/q5_1.cu"
#include "formats/q5_k.cu"
#include "formats/q6_k.cu"
#include "formats/q8_0.cu"
#pragma pop_macro("KERNEL")
#pragma pop_macro("CONSTANT")

// clang-format off
#define FORMATS(X) \
    X(F16) X(Q8_0) X(Q4_0) X(Q4_1) X(Q5_0) X(Q5_1) X(Q2_K) X(Q3_K) X(Q4_K) X(Q5_K) X(Q6_K) X(IQ1_S) X(IQ1_M) \
    X(IQ2_XXS) X(IQ2_XS) X(IQ2_S) X(IQ3_XXS) X(IQ3_S) X(IQ4_NL) X(IQ4_XS) X(MXFP4)
// clang-format on

#define NUMBER(Format) k##Format,
enum FormatNumber { FORMATS(NUMBER) };
#undef NUMBER

#define EXPORT(Format) CONSTANT(format_##Format, k##Format)
FORMATS(EXPORT)
#undef EXPORT

template <class T>
struct Tag {
    using Type = T;
};

// Calls `use(Tag<Format>())`.
template <class Use>
INLINE void with_format(uint32_t number, Use use) {
#define CASE(Format) \
    case k##Format:  \
        return use(Tag<Format>());
    switch (number) { FORMATS(CASE) }
#undef CASE
}

// The workers fill the format's tables. A barrier must come before and after.
template <int Threads>
INLINE void load_tables_of(uint32_t number) {
    with_format(number, [](auto format) {
        static_assert(decltype(format)::Type::kTableBytes <= COMMON_TABLE_BYTES);
        load_tables<typename decltype(format)::Type, Threads>();
    });
}
