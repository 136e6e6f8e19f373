// From the text of a module to a Program.
#include <cstring>

#include "ptx.h"

namespace ptx {
namespace {

// Reads as NaN in every float type, and as an address that no allocation has.
constexpr uint64_t UNDEFINED = 0x7ff8dead7fc0dead;

bool is_word_letter(char letter) { return isalnum(letter) || strchr("_$%.", letter); }

std::vector<std::string> tokens_of(const std::string& text) {
    std::vector<std::string> tokens;
    for (size_t at = 0, end; at < text.size(); at = end) {
        end = at + 1;
        if (text.compare(at, 2, "//") == 0) {
            end = text.find('\n', at);
        } else if (!isspace(text[at])) {
            if (is_word_letter(text[at]) || text[at] == '-') {
                while (end < text.size() && is_word_letter(text[end])) end++;
            }
            tokens.push_back(text.substr(at, end - at));
        }
    }
    return tokens;
}

struct Scope {
    std::map<std::string, int> registers;
    // How many registers each declaration such as %r<9> has. They are made when they are first named.
    std::map<std::string, int> families;
    std::map<std::string, uint32_t> labels;
    // The branches whose labels are yet to be found.
    std::vector<std::pair<size_t, std::string>> branches;
};

class Parser {
public:
    Parser(Program& program, const std::string& text) : program(program), tokens(tokens_of(text)), scopes(1) {
        for (const char* name : {"%tid.x", "%ctaid.x", "%ntid.x"}) scopes[0].registers[name] = new_register(0);
        while (at < tokens.size()) statement();
        if (scopes.size() != 1 || !scopes[0].branches.empty()) fail("a brace or a label is missing");
    }

private:
    Program& program;
    const std::vector<std::string> tokens;
    size_t at = 0;
    std::vector<Scope> scopes;
    std::map<uint64_t, int> constants;

    [[noreturn]] void fail(const std::string& why) { die("the PTX of %s: %s", program.name.c_str(), why.c_str()); }

    const std::string& take() { return tokens.at(at++); }

    bool take_if(const char* token) { return tokens.at(at) == token && ++at; }

    void skip_past(const char* token) {
        while (take() != token) {}
    }

    int new_register(uint64_t value) {
        program.first_values.push_back(value);
        return program.first_values.size() - 1;
    }

    int constant(uint64_t value) { return constants.count(value) ? constants[value] : constants[value] = new_register(value); }

    void statement() {
        const std::string& word = take();
        if (word == "{") {
            scopes.emplace_back();
        } else if (word == "}") {
            close_scope();
        } else if (word == ".version" || word == ".target" || word == ".address_size" || word == ".minnctapersm") {
            take();
        } else if (word == ".visible" || word == ".extern" || word == "(" || word == ")") {
        } else if (word == ".entry") {
            program.name = take();
        } else if (word == ".maxntid") {
            program.most_threads = std::stoi(take());
            at += std::size({",", "1", ",", "1"});
        } else if (word == ".pragma") {
            skip_past(";");
        } else if (word == ".reg") {
            declare_registers();
        } else if (word == ".param" || word == ".shared" || word == ".local" || word == ".global") {
            declare_variable(word);
        } else if (take_if(":")) {
            if (!scopes.back().labels.emplace(word, program.code.size()).second) fail(word + " is defined twice");
        } else {
            at--;
            instruction();
        }
    }

    void close_scope() {
        const Scope scope = std::move(scopes.back());
        scopes.pop_back();
        for (const auto& [branch, label] : scope.branches) {
            if (scope.labels.count(label)) {
                program.code[branch].target = scope.labels.at(label);
            } else {
                scopes.back().branches.emplace_back(branch, label);
            }
        }
        if (scopes.size() == 1) program.outermost_registers = scope.registers;
    }

    void declare_registers() {
        take();
        do {
            const std::string& name = take();
            if (take_if("<")) {
                scopes.back().families[name] = std::stoi(take());
                skip_past(">");
            } else {
                scopes.back().registers[name] = new_register(UNDEFINED);
            }
        } while (take() == ",");
    }

    void declare_variable(const std::string& kind) {
        skip_past(".b8");
        const std::string& name = take();
        skip_past("[");
        const size_t bytes = tokens[at] == "]" ? 0 : std::stoul(take());
        skip_past("]");
        uint64_t address;
        if (kind == ".global") {
            auto& values = program.globals.emplace_back();
            skip_past("{");
            do values.push_back(std::stoi(take()));
            while (take() == ",");
            address = reinterpret_cast<uintptr_t>(values.data());
        } else {
            const Space space = kind == ".param" ? Space::PARAM : kind == ".shared" ? Space::SHARED : Space::LOCAL;
            program.variables.push_back({space, bytes});
            address = program.variables.size() * VARIABLE_STEP;
            if (space == Space::PARAM) program.argument_bytes = bytes;
        }
        scopes.back().registers[name] = constant(address);
        take_if(";");
    }

    int operand(const std::string& word) {
        if (word.compare(0, 2, "0f") == 0 || word.compare(0, 2, "0d") == 0) return constant(std::stoull(word.substr(2), nullptr, 16));
        if (isdigit(word[0]) || word[0] == '-') return constant(std::stoull(word, nullptr, 0));
        const size_t digits = word.find_last_not_of("0123456789") + 1;
        for (auto scope = scopes.rbegin(); scope != scopes.rend(); scope++) {
            if (scope->registers.count(word)) return scope->registers[word];
            const auto family = scope->families.find(word.substr(0, digits));
            if (family != scope->families.end() && digits < word.size() && std::stoi(word.substr(digits)) < family->second) {
                return scope->registers[word] = new_register(UNDEFINED);
            }
        }
        fail(word + " is not declared");
    }

    void instruction() {
        Instruction made;
        for (size_t token = at; tokens.at(token) != ";"; token++) made.text += tokens[token] + " ";
        if (take_if("@")) {
            made.guard_is_negated = take_if("!");
            made.guard = operand(take());
        }
        made.opcode.emplace_back();
        for (char letter : take()) letter == '.' ? void(made.opcode.emplace_back()) : made.opcode.back().push_back(letter);
        if (made.opcode[0] == "bra") scopes.back().branches.emplace_back(program.code.size(), take());
        for (std::string word; (word = take()) != ";";) {
            if (word == "[") {
                made.operands.push_back(operand(take()));
                made.offsets.push_back(take_if("+") ? std::stoll(take()) : 0);
            } else if (!strchr("]{},|", word[0])) {
                made.operands.push_back(operand(word));
            }
        }
        decode(made);
        program.code.push_back(std::move(made));
    }
};

}  // namespace

Program::Program(const std::string& text) { Parser(*this, text); }

}  // namespace ptx
