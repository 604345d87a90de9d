// The CPU engine for SMD: the same kernels, on dual numbers.
#include "training/cpu/stepper.h"

namespace crf::training::cpu {

template std::unique_ptr<Engine<float>> make_engine<Dual<float>>(const Task<float>&,
                                                                 const Rule<float>&,
                                                                 const Threads&);

}  // namespace crf::training::cpu
